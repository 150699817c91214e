#include "backend.h"

#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "flash_attn_ext.h"
#include "ggml-impl.h"
#include "thread_bridge.h"

namespace custom_sdpa::ggml {
namespace {

std::atomic<uint64_t> served;

// ggml computes a copy of the graph in which each claimed node is a custom op. So the graph is not
// split, and attention runs on the threads that run everything else, whatever their pool.
class Backend : public ggml_backend {
 public:
  Backend(ggml_backend_t cpu, ggml_backend_dev_t owner) : ggml_backend(*cpu), cpu_(cpu) {
    device = owner;
    iface.free = [](ggml_backend_t self) { delete static_cast<Backend*>(self); };
    iface.graph_compute = graph_compute;
  }
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() { ggml_backend_free(cpu_); }

  static ggml_status graph_compute(ggml_backend_t self, ggml_cgraph* graph) {
    return static_cast<Backend*>(self)->compute(*graph);
  }

  bool bypass = false;

 private:
  // Stands in for a claimed node, and has the same data.
  struct CustomOp : ggml_tensor {
    const ggml_tensor* original;
  };

  ggml_status compute(ggml_cgraph graph) {
    nodes_.assign(graph.nodes, graph.nodes + graph.n_nodes);
    custom_ops_.clear();
    for (ggml_tensor*& node : nodes_)
      if (!bypass && claims(*node)) node = &replace(*node);
    graph.nodes = nodes_.data();
    status_ = Status();
    const ggml_status outcome = cpu_->iface.graph_compute(cpu_, &graph);
    if (status_.ok()) return outcome;
    GGML_LOG_ERROR("custom-sdpa: %s\n", status_.message().c_str());
    return status_.code() == CUSTOM_SDPA_OUT_OF_MEMORY ? GGML_STATUS_ALLOC_FAILED
                                                       : GGML_STATUS_FAILED;
  }

  CustomOp& replace(const ggml_tensor& node) {
    CustomOp& custom = custom_ops_.emplace_back(CustomOp{node, &node});
    const ggml_custom_op_params parameters{run, GGML_N_TASKS_MAX, this};
    custom.op = GGML_OP_CUSTOM;
    std::memcpy(custom.op_params, &parameters, sizeof parameters);
    return custom;
  }

  static void run(ggml_tensor* node, int thread, int threads, void* backend) {
    Backend& self = *static_cast<Backend*>(backend);
    if (thread > 0) return self.bridge_.follow(thread);
    self.bridge_.lead(threads, [&] {
      if (self.status_.ok())
        self.status_ = self.attend(*static_cast<CustomOp*>(node)->original, threads);
    });
  }

  Status attend(const ggml_tensor& node, int threads) {
    Context& library = contexts_[threads];
    if (library.get() == nullptr) {
      custom_sdpa_context_options options{};
      options.threads = threads;
      options.parallel_for = ThreadBridge::parallel_for;
      options.pool = &bridge_;
      Result<Context> created = Context::create(options);
      if (!created.status.ok()) return created.status;
      library = std::move(created.value);
    }
    Status status = library.attention(to_attention(node));
    // ggml's log is silent by default in most tools, and users need to know that we run.
    if (status.ok() && served.fetch_add(1, std::memory_order_relaxed) == 0)
      std::fprintf(stderr, "custom-sdpa: serving FLASH_ATTN_EXT with %s\n",
                   library.capabilities().value.isa);
    return status;
  }

  ggml_backend_t cpu_;
  std::vector<ggml_tensor*> nodes_;
  std::deque<CustomOp> custom_ops_;
  ThreadBridge bridge_;
  // By thread count, which llama.cpp changes between prompts and generation.
  std::map<int, Context> contexts_;
  Status status_;
};

}  // namespace

ggml_backend_t wrap(ggml_backend_t cpu, ggml_backend_dev_t device) {
  return cpu == nullptr ? nullptr : new Backend(cpu, device);
}

void set_bypass(ggml_backend_t backend, bool bypass) {
  if (backend->iface.graph_compute == Backend::graph_compute)
    static_cast<Backend*>(backend)->bypass = bypass;
}

uint64_t served_count() { return served.load(std::memory_order_relaxed); }

}  // namespace custom_sdpa::ggml
