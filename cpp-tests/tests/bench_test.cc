// The benchmark, as a user runs it: on shapes, suites and files, good and bad.
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "tests/fixture.h"

namespace sdpa_test {
namespace {

namespace fs = std::filesystem;

struct Stored {
  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  // Empty: random bytes that are small finite numbers in every float type.
  std::string data{};
};

std::string WithLength(const std::string& header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

std::string Safetensors(const std::vector<Stored>& tensors) {
  Random random(0);
  std::string header = R"({"__metadata__":{"from":"a test"})";
  std::string data;
  for (const Stored& tensor : tensors) {
    int64_t bytes = std::stoi(tensor.dtype.substr(tensor.dtype.find_first_of("1368"))) / 8;
    for (const int64_t size : tensor.shape) bytes *= size;
    header += Text(",\"", tensor.name, R"(":{"dtype":")", tensor.dtype, R"(","shape":)",
                   List(tensor.shape), R"(,"data_offsets":[)", data.size(), ',',
                   data.size() + bytes, "]}");
    data += tensor.data;
    for (auto i = static_cast<int64_t>(tensor.data.size()); i < bytes; ++i) {
      data += static_cast<char>(random.Pick({0x3e, 0x3f, 0xbe, 0xbf}));
    }
  }
  return WithLength(header + "}  ") + data;
}

std::string Qkv(const std::string& dtype, const std::vector<int64_t>& q,
                const std::vector<int64_t>& kv) {
  return Safetensors({{"k", dtype, kv}, {"q", dtype, q}, {"v", dtype, kv}});
}

class Bench : public testing::Test {
 protected:
  void SetUp() override { fs::create_directory(directory_); }
  void TearDown() override { fs::remove_all(directory_); }

  std::string Read(const char* name) const {
    return Text(std::ifstream(directory_ / name).rdbuf());
  }

  // -1 if it did not exit by itself.
  int StatusOf(const std::string& flags) const {
    const std::string command =
        Text("cd ", directory_, " && ", environment_, ' ', build_ / "sdpa_bench",
             " >output 2>&1 --rounds 1 --seconds 0.001 ", flags);
    const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  void ExpectSaved(std::initializer_list<const char*> words) const {
    const std::string saved = Read("results.json");
    for (const char* word : words)
      EXPECT_NE(saved.find(word), std::string::npos) << "no '" << word << "' in\n" << saved;
  }

  void Expect(const std::string& flags, int want, std::initializer_list<const char*> words) const {
    const int status = StatusOf(flags);
    const std::string output = Read("output");
    EXPECT_EQ(status, want) << flags << '\n' << output;
    for (const char* word : words)
      EXPECT_NE(output.find(word), std::string::npos) << flags << ": no '" << word << "' in\n"
                                                      << output;
  }

  void ExpectOfFile(const std::string& contents, const std::string& flags, int want,
                    std::initializer_list<const char*> words) const {
    std::ofstream(directory_ / "my file.safetensors", std::ios::binary) << contents;
    Expect("--tensors 'my file.safetensors' " + flags, want, words);
  }

  void ExpectBadFile(const std::string& contents, const char* cause) const {
    ExpectOfFile(contents, "", 2, {"my file", cause});
  }

  fs::path build_ = fs::read_symlink("/proc/self/exe").parent_path();
  std::string environment_;
  fs::path directory_ = Text(testing::TempDir(), "sdpa_bench-test-", getpid());
};

TEST_F(Bench, TimesOneShapeInEachLayout) {
  Expect("--heads 4 --kv-heads=2 --rows 40 --keys 90 --dim 32 --json results.json", 0,
         {"4/2 heads, 40 x 90, D32", "flash", "standard µs", "v-transposed µs", "GFLOP/s"});
  EXPECT_NE(Read("results.json").find("\"microseconds\": "), std::string::npos);
  Expect(
      "--keys 100 --window 20 --softcap 9 --page-size 16 --cache-dtype int8 --keep 8 --dtype bf16",
      0, {"GB/s"});
}

TEST_F(Bench, RunsSuites) {
  Expect("--suite cache --filter 'update 1 '", 0, {": both", ": update"});
  Expect("--suite executorch,dynamic-mask,grid --filter 256 --preset quick", 0,
         {"mask over 2048", "W2048", "B1 S256 causal: f16"});
  Expect("--suite all --list", 0,
         {"cache: prefill 2048", "long: S16384 D256 causal", "decode: 64 x 4096", "8-bit: 96/8"});
}

TEST_F(Bench, RunsTheSuitesOfServersAndOfTheNewestModels) {
  Expect("--suite serving --filter 'B1 32/8 heads, 1 rows'", 0, {": bf16", ": fp8", "GB/s"});
  EXPECT_EQ(Read("output").find("Of the floor: ") != std::string::npos, gpu::Present());
  Expect("--suite latent --filter 'cpu B1 16 heads'", 0, {"1 x 4096"});
  Expect("--suite sparse --filter 'cpu latent, 1 x'", 0, {": dense", ": top-2048"});
  Expect("--suite serving --list", 0, {"B64 64/1 heads, 512 rows", "tree of 64", "shared prefix"});
}

TEST_F(Bench, ChecksAndTimesTheBackwardPass) {
  const std::string shape = "--backward --heads 4 --kv-heads 2 --rows 70 --keys 90 --dim 32 ";
  for (const char* flags : {"", "--dtype bf16 --window 20 --softcap 3", "--dtype f16 --keep 8"})
    Expect(shape + flags, 0, {"70 x 90", "backward"});
  Expect("--backward --heads 1 --keys 1", 0, {"backward"});
  Expect("--backward --list", 0, {"training: cpu", "grid: B1 S128", "long: S4096 D128"});
  Expect(shape + "--page-size 16", 2, {"--backward", "pages"});
  environment_ = Text("LD_LIBRARY_PATH=", build_, ":$LD_LIBRARY_PATH LD_PRELOAD=libfaulty.so");
  Expect(shape + "--algorithm flash", 1,
         {"does not match the f64 reference", "dK has relative L2"});
}

TEST_F(Bench, ACaseOfTwoSuitesRunsInEitherAndOnlyOnce) {
  Expect("--suite 8-bit --list", 0, {"8-bit: prefill 2048 f32"});
  Expect("--suite all --filter 'prefill 2048 f32' --list", 0, {});
  EXPECT_EQ(Read("output"), "cpu-features: prefill 2048 f32\n");
}

TEST_F(Bench, OneWrongElementEndsItWithAFailureThatTheFileRecords) {
  Expect("--keys 100 --json results.json", 0, {});
  ExpectSaved({R"("status": "ok")", "microseconds"});
  environment_ = Text("LD_LIBRARY_PATH=", build_, ":$LD_LIBRARY_PATH LD_PRELOAD=libfaulty.so");
  Expect("--keys 100 --json results.json", 1,
         {"does not match the f64 reference", "heads 0 rows 0 channels 3"});
  ExpectSaved({R"("status": "failed")", "does not match the f64 reference", R"("results": [])"});
  Expect("--keys 100 --json -", 1, {R"("status": "failed")"});
}

TEST_F(Bench, ARunThatIsKilledLeavesNoOlderResults) {
  Expect("--keys 100 --json results.json", 0, {});
  environment_ = "ulimit -t 1 &&";
  EXPECT_NE(StatusOf("--keys 100 --algorithm flash --seconds 60 --json results.json"), 0);
  ExpectSaved({R"("status": "incomplete")", R"("results": [])"});
}

TEST_F(Bench, OutputThatCannotBeWrittenIsAFailure) {
  Expect("--keys 10 --json /dev/full", 1, {"cannot write /dev/full"});
  EXPECT_EQ(StatusOf("--keys 10 >/dev/full"), 1);
}

TEST_F(Bench, RefusesBadFlags) {
  Expect("--sweet cache", 2, {"--sweet", "not expected"});
  Expect("--suite cash", 2, {"--suite", "cash", "cache"});
  Expect("--rows 1e3", 2, {"--rows", "'1e3'"});
  Expect("--rows", 2, {"--rows", "missing"});
  Expect("--json ''", 2, {"--json needs a value"});
  Expect("--seconds nan", 2, {"--seconds", "'nan'"});
  Expect("--threads 1025", 2, {"--threads", "1024"});
  Expect("--heads 7 --kv-heads 2", 2, {"multiple"});
  Expect("--rows 9 --keys 8", 2, {"--keys is 8"});
  Expect("--suite cache --rows 9", 2, {"exclude"});
  Expect("--filter nothing", 2, {"no case"});
  Expect("--json absent/results.json", 2, {"cannot write"});
  Expect("--help", 0, {"--kv-heads", "dynamic-mask", "Exit status"});
  environment_ = "CUSTOM_SDPA_ISA=mmx";
  Expect("--keys 10", 2, {"CUSTOM_SDPA_ISA"});
}

TEST_F(Bench, RefusesWhatItCannotServeBeforeAnythingRuns) {
  std::ofstream(directory_ / "results.json") << "earlier results";
  const auto expect_refusal = [&](const std::string& flags,
                                  std::initializer_list<const char*> words) {
    Expect(flags + " --json results.json", 2, words);
    EXPECT_EQ(Read("output").find("[1/"), std::string::npos) << flags << ": a case was started";
    EXPECT_EQ(Read("results.json"), "earlier results") << flags;
  };
  expect_refusal("--precision fp8 --algorithm flash", {"no algorithm", "precision"});
  expect_refusal("--heads 1 --keys 1 --dim 5000", {"head size 5000"});
  expect_refusal("--algorithm flash,gemm --dtype bf16", {"gemm"});
  expect_refusal("--batch 2000000000 --keys 2000000000", {"GB of memory"});
  if (!gpu::Present()) {
    expect_refusal("--precision fp8", {"no algorithm", "precision"});
    expect_refusal("--suite long", {"too large for a CPU"});
  }
  // OpenBLAS maps memory for each core.
  environment_ = "ulimit -d 5500000 && OPENBLAS_NUM_THREADS=1";
  expect_refusal("--keys 300000", {"needs 10.5 GB of memory", "--layout"});
}

TEST_F(Bench, ReadsEachFloatTypeInEitherLayout) {
  for (const char* dtype : {"F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2"}) {
    ExpectOfFile(Qkv(dtype, {1, 30, 4, 16}, {1, 30, 2, 16}), "", 0,
                 {"B1, 4/2 heads, 30 x 30, D16", "int8", "cosine"});
  }
  ExpectOfFile(Qkv("F16", {2, 4, 3, 16}, {2, 2, 30, 16}), "--layout transposed", 0,
               {"B2, 4/2 heads, 3 x 30, D16"});
  ExpectOfFile(Safetensors({{"Query", "F32", {9, 2, 8}},
                            {"key", "F16", {9, 1, 8}},
                            {"V", "BF16", {9, 1, 4}},
                            {"ids", "I64", {3}}}),
               "", 0, {"B1, 2/1 heads, 9 x 9, D8: f32"});
}

TEST_F(Bench, NamesWhatIsWrongWithAFile) {
  const std::string good = Qkv("F16", {1, 30, 4, 16}, {1, 30, 2, 16});
  for (const size_t kept : {size_t{5}, size_t{40}, good.size() / 2, good.size() - 1})
    ExpectBadFile(good.substr(0, kept), "cut off");
  ExpectBadFile("", "empty");
  ExpectBadFile("PK\x03\x04 and so on", "torch.save");
  ExpectBadFile("version https://git-lfs.github.com/spec/v1", "Git LFS");
  ExpectBadFile("q,k,v\n1,2,3\n", "not a safetensors file");
  ExpectBadFile(WithLength("{\"q\":"), "not valid JSON");
  ExpectBadFile(WithLength(std::string(100000, '[')), "nested");
  ExpectBadFile(WithLength(R"({"q":{"dtype":"F16","shape":[1,-2,3]}})"), "q has shape [1,-2,3]");
  ExpectBadFile(WithLength(R"({"q":{"dtype":"F16","shape":[1,2,3],"data_offsets":[0,6]}})"),
                "a span of 12 bytes");
  ExpectBadFile(WithLength(R"({"q":{"dtype":"F16","shape":[4294967296,4294967296,1]}})"),
                "overflows");
  ExpectBadFile(Safetensors({{"lm_head.weight", "F16", {4, 4}}}), "lm_head.weight");
  ExpectBadFile(Qkv("I32", {1, 3, 2, 4}, {1, 3, 2, 4}), "I32");
  ExpectBadFile(Qkv("F16", {3, 4}, {3, 4}), "4 dimensions");
  ExpectBadFile(Qkv("F16", {1, 0, 2, 4}, {1, 3, 2, 4}), "empty");
  ExpectBadFile(Qkv("F16", {1, 3, 2, 4}, {1, 3, 2, 8}), "head sizes");
  ExpectBadFile(Qkv("F16", {1, 4, 30, 16}, {1, 2, 30, 16}), "--layout transposed");
  ExpectBadFile(
      Safetensors(
          {{"q", "F16", {1, 1, 1}}, {"k", "F16", {1, 1, 1}, "\xff\x7f"}, {"v", "F16", {1, 1, 1}}}),
      "k[0,0,0,0] is nan");
  Expect("--tensors absent.safetensors", 2, {"No such file"});
  Expect("--tensors .", 2, {"directory"});
}

TEST_F(Bench, DoesNotOverwriteItsInput) {
  const std::string good = Qkv("F16", {1, 3, 2, 4}, {1, 3, 2, 4});
  ExpectOfFile(good, "--json './my file.safetensors'", 2, {"overwrite"});
  EXPECT_TRUE(Read("my file.safetensors") == good);
}

}  // namespace
}  // namespace sdpa_test
