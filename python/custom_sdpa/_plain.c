// The commonest call, without the interpreter: four-dimensional floats that the library can take as
// they are. After a decode step has flushed the caches, the general path takes tens of µs.
//
// Anything else gives None, and the general path then serves it or names its fault.

#define Py_LIMITED_API 0x030a0000
#include <Python.h>
#include <custom_sdpa.h>
#include <stdbool.h>

// The arguments of both functions. The first four are bound once.
enum {
  kAttention,  // the address of custom_sdpa_attention
  kTypeCode,   // dtype -> the library's code, or None
  kEmpty,      // numpy.empty, for arrays
  kRunOnCuda,  // (device, the address of the arguments) -> status, for tensors
  kQuery,
  kKey,
  kValue,
  kOut,
  kIsCausal,
  kScale,
  kEnableGqa,
  kStartPos,
  kArgumentCount
};

enum { kOnHost = -1 };

// The general path asks for huge pages from here on, and its own time no longer counts.
static const double kLargeResultBytes = 4 << 20;

static struct {
  PyObject *array_struct, *data_ptr, *dtype, *get_device, *is_cpu, *is_cuda, *is_neg, *new_empty,
      *requires_grad, *shape, *stride;
} names;

// These take a new reference or NULL, and give false for NULL. A false result anywhere in this file
// leaves it to PyErr_Occurred to tell an error from a call that is merely not plain.

static bool take_if(PyObject* object, const PyObject* expected) {
  Py_XDECREF(object);
  return object == expected;
}

static bool take_integer(PyObject* object, int64_t* number) {
  const bool is_integer = object != NULL && PyLong_Check(object);
  int overflow = 0;
  if (is_integer) *number = PyLong_AsLongLongAndOverflow(object, &overflow);
  Py_XDECREF(object);
  return is_integer && !overflow;
}

static bool take_four(PyObject* tuple, int64_t numbers[4]) {
  bool taken = tuple != NULL && PyTuple_Check(tuple) && PyTuple_Size(tuple) == 4;
  for (int i = 0; taken && i < 4; ++i)
    taken = take_integer(Py_NewRef(PyTuple_GetItem(tuple, i)), &numbers[i]);
  Py_XDECREF(tuple);
  return taken;
}

static PyObject* call_method(PyObject* object, PyObject* name) {
  return PyObject_CallMethodObjArgs(object, name, NULL);
}

// How to read and make one kind of array.
typedef struct {
  // Fills in the shape, the strides and the data.
  bool (*describe)(PyObject* array, bool written, custom_sdpa_tensor* tensor, int64_t* device);
  // A contiguous array like the query.
  PyObject* (*empty)(PyObject* const* arguments, const int64_t shape[4]);
  bool (*address)(PyObject* array, void** data);
} Kind;

// ---- NumPy

// The start of what `__array_struct__` points to.
typedef struct {
  int two, ndim;
  char type_kind;
  int item_size, flags;
  Py_intptr_t *shape, *strides;
  void* data;
} ArrayInterface;

enum { kAligned = 0x100, kWritable = 0x400 };

static bool describe_array(PyObject* array, bool written, custom_sdpa_tensor* tensor,
                           int64_t* device) {
  PyObject* capsule = PyObject_GetAttr(array, names.array_struct);
  const ArrayInterface* face = capsule != NULL ? PyCapsule_GetPointer(capsule, NULL) : NULL;
  const int needed = written ? kAligned | kWritable : kAligned;
  bool plain = face != NULL && face->ndim == 4 && (face->flags & needed) == needed;
  for (int i = 0; plain && i < 4; ++i) {
    tensor->data = face->data;
    tensor->shape[i] = face->shape[i];
    tensor->strides[i] = face->strides[i] / face->item_size;
    plain = face->strides[i] >= 0;
  }
  Py_XDECREF(capsule);
  *device = kOnHost;
  return plain;
}

static PyObject* empty_array(PyObject* const* arguments, const int64_t shape[4]) {
  const long long b = shape[0], h = shape[1], s = shape[2], d = shape[3];
  PyObject* dtype = PyObject_GetAttr(arguments[kQuery], names.dtype);
  return PyObject_CallFunction(arguments[kEmpty], "(LLLL)N", b, h, s, d, dtype);
}

static bool array_address(PyObject* array, void** data) {
  custom_sdpa_tensor tensor;
  int64_t device = 0;
  if (!describe_array(array, true, &tensor, &device)) return false;
  *data = tensor.data;
  return true;
}

// ---- PyTorch

static bool tensor_address(PyObject* tensor, void** data) {
  PyObject* address = call_method(tensor, names.data_ptr);
  if (address == NULL) return false;
  *data = PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  return !PyErr_Occurred();
}

static bool describe_tensor(PyObject* source, bool written, custom_sdpa_tensor* tensor,
                            int64_t* device) {
  (void)written;
  *device = kOnHost;
  const bool placed =
      take_if(PyObject_GetAttr(source, names.is_cpu), Py_True) ||
      (!PyErr_Occurred() && take_if(PyObject_GetAttr(source, names.is_cuda), Py_True) &&
       take_integer(call_method(source, names.get_device), device));
  return placed && take_if(PyObject_GetAttr(source, names.requires_grad), Py_False) &&
         take_if(call_method(source, names.is_neg), Py_False) &&
         take_four(PyObject_GetAttr(source, names.shape), tensor->shape) &&
         take_four(call_method(source, names.stride), tensor->strides) &&
         tensor_address(source, &tensor->data);
}

static PyObject* empty_tensor(PyObject* const* arguments, const int64_t shape[4]) {
  const long long b = shape[0], h = shape[1], s = shape[2], d = shape[3];
  PyObject* method = PyObject_GetAttr(arguments[kQuery], names.new_empty);
  PyObject* tensor = method != NULL ? PyObject_CallFunction(method, "LLLL", b, h, s, d) : NULL;
  Py_XDECREF(method);
  return tensor;
}

// ---- The call

static bool describe(const Kind* kind, PyObject* const* arguments, int which,
                     custom_sdpa_tensor* tensor, int64_t* device) {
  PyObject* array = arguments[which];
  if (Py_TYPE(array) != Py_TYPE(arguments[kQuery])) return false;
  PyObject* dtype = PyObject_GetAttr(array, names.dtype);
  if (dtype == NULL) return false;
  int64_t code = 0;
  const bool is_float =
      take_integer(PyObject_CallFunctionObjArgs(arguments[kTypeCode], dtype, NULL), &code) &&
      (code == CUSTOM_SDPA_F32 || code == CUSTOM_SDPA_F16 || code == CUSTOM_SDPA_BF16);
  Py_DECREF(dtype);
  if (!is_float || !kind->describe(array, which == kOut, tensor, device)) return false;
  tensor->dtype = (int32_t)code;
  tensor->device = *device == kOnHost ? CUSTOM_SDPA_HOST : CUSTOM_SDPA_CUDA;
  tensor->ndim = 4;
  return tensor->strides[3] == 1;
}

static bool set_scalars(PyObject* const* arguments, custom_sdpa_attention_args* args) {
  const int is_causal = PyObject_IsTrue(arguments[kIsCausal]);
  if (is_causal < 0) return false;
  args->flags = is_causal ? CUSTOM_SDPA_CAUSAL : 0;
  if (arguments[kScale] != Py_None) {
    if (!PyFloat_Check(arguments[kScale])) return false;
    args->scale = PyFloat_AsDouble(arguments[kScale]);
    args->flags |= CUSTOM_SDPA_HAS_SCALE;
  }
  if (arguments[kStartPos] != Py_None) {
    if (!take_integer(Py_NewRef(arguments[kStartPos]), &args->start_pos)) return false;
    args->flags |= CUSTOM_SDPA_HAS_START_POS;
  }
  return true;
}

// The result, which `out` then describes.
static PyObject* new_result(const Kind* kind, PyObject* const* arguments,
                            const custom_sdpa_tensor* q, int64_t value_size,
                            custom_sdpa_tensor* out) {
  *out = *q;
  out->shape[3] = value_size;
  double bytes = q->dtype == CUSTOM_SDPA_F32 ? 4 : 2;
  for (int i = 0; i < 4; ++i) bytes *= (double)out->shape[i];
  if (bytes == 0 || (bytes >= kLargeResultBytes && q->device == CUSTOM_SDPA_HOST)) return NULL;
  PyObject* result = kind->empty(arguments, out->shape);
  if (result == NULL || !kind->address(result, &out->data)) {
    Py_XDECREF(result);
    return NULL;
  }
  for (int i = 2; i >= 0; --i) out->strides[i] = out->strides[i + 1] * out->shape[i + 1];
  return result;
}

static bool run(PyObject* const* arguments, int64_t device, custom_sdpa_attention_args* args) {
  int64_t status = CUSTOM_SDPA_OK;
  if (device != kOnHost) {
    PyObject* returned = PyObject_CallFunction(arguments[kRunOnCuda], "LN", (long long)device,
                                               PyLong_FromVoidPtr(args));
    return take_integer(returned, &status) && status == CUSTOM_SDPA_OK;
  }
  __typeof__(&custom_sdpa_attention) attention = PyLong_AsVoidPtr(arguments[kAttention]);
  if (attention == NULL) return false;
  PyThreadState* thread = PyEval_SaveThread();
  status = attention(NULL, args);
  PyEval_RestoreThread(thread);
  return status == CUSTOM_SDPA_OK;
}

// The result, or NULL.
static PyObject* attend(const Kind* kind, PyObject* const* arguments) {
  custom_sdpa_tensor tensors[4];
  custom_sdpa_tensor *q = &tensors[0], *k = &tensors[1], *v = &tensors[2], *out = &tensors[3];
  const bool has_out = arguments[kOut] != Py_None;
  int64_t devices[4];
  for (int i = 0; i < 3 + has_out; ++i) {
    if (!describe(kind, arguments, kQuery + i, &tensors[i], &devices[i])) return NULL;
    const bool alike = devices[i] == devices[0] && tensors[i].dtype == q->dtype;
    if (!alike || tensors[i].shape[0] != q->shape[0]) return NULL;
  }
  if (k->shape[1] != v->shape[1]) return NULL;
  if (q->shape[1] != k->shape[1] && PyObject_IsTrue(arguments[kEnableGqa]) != 1) return NULL;

  custom_sdpa_attention_args args = {
      .struct_size = sizeof args, .q = q, .k = k, .v = v, .out = out};
  if (!set_scalars(arguments, &args)) return NULL;
  PyObject* result =
      has_out ? Py_NewRef(arguments[kOut]) : new_result(kind, arguments, q, v->shape[3], out);
  if (result != NULL && !run(arguments, devices[0], &args)) Py_CLEAR(result);
  return result;
}

static PyObject* try_attention(const Kind* kind, PyObject* const* arguments, Py_ssize_t count) {
  if (count != kArgumentCount)
    return PyErr_Format(PyExc_TypeError, "%zd arguments; expected %d", count, kArgumentCount);
  PyObject* result = attend(kind, arguments);
  return result != NULL || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

static PyObject* on_arrays(PyObject* Py_UNUSED(module), PyObject* const* arguments,
                           Py_ssize_t count) {
  return try_attention(&(Kind){describe_array, empty_array, array_address}, arguments, count);
}

static PyObject* on_tensors(PyObject* Py_UNUSED(module), PyObject* const* arguments,
                            Py_ssize_t count) {
  return try_attention(&(Kind){describe_tensor, empty_tensor, tensor_address}, arguments, count);
}

static bool intern(PyObject** name, const char* text) {
  *name = PyUnicode_InternFromString(text);
  return *name != NULL;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python chooses the name.
PyMODINIT_FUNC PyInit__plain(void) {
  static PyMethodDef methods[] = {
      {"on_arrays", (PyCFunction)(void (*)(void))on_arrays, METH_FASTCALL, NULL},
      {"on_tensors", (PyCFunction)(void (*)(void))on_tensors, METH_FASTCALL, NULL},
      {NULL, NULL, 0, NULL}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_plain", .m_size = -1,
                               .m_methods = methods};
  const bool named = intern(&names.array_struct, "__array_struct__") &&
                     intern(&names.data_ptr, "data_ptr") && intern(&names.dtype, "dtype") &&
                     intern(&names.get_device, "get_device") && intern(&names.is_cpu, "is_cpu") &&
                     intern(&names.is_cuda, "is_cuda") && intern(&names.is_neg, "is_neg") &&
                     intern(&names.new_empty, "new_empty") &&
                     intern(&names.requires_grad, "requires_grad") &&
                     intern(&names.shape, "shape") && intern(&names.stride, "stride");
  return named ? PyModule_Create(&module) : NULL;
}
