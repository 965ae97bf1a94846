/* Reads a call's values: into a key that selects the binary, and into the numbers that it is passed. */
#include "dispatch.h"

int append_key(Arguments *arguments, const void *bytes, Py_ssize_t size) {
    if (size > MAX_KEY_BYTES - arguments->key_size) return DECLINED;
    memcpy(arguments->key + arguments->key_size, bytes, (size_t)size);
    arguments->key_size += size;
    return DONE;
}

static inline int append_tagged(Arguments *arguments, char tag, const void *bytes, Py_ssize_t size) {
    return append_key(arguments, &tag, 1) && append_key(arguments, bytes, size);
}

static int append_text(Arguments *arguments, char tag, PyObject *text) {
    Py_ssize_t size;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &size);
    if (!bytes) {
        PyErr_Clear();
        return DECLINED;
    }
    return append_tagged(arguments, tag, &size, sizeof size) && append_key(arguments, bytes, size);
}

static inline int append_leaf(Arguments *arguments, int role, Leaf leaf) {
    if (!(role & ROLE_RUNTIME)) return DONE;
    if (arguments->leaf_count == MAX_LEAVES) return DECLINED;
    arguments->leaves[arguments->leaf_count++] = leaf;
    return DONE;
}

typedef struct {
    uint16_t dtype;
    int8_t device_type, device_index;
} TensorKind; /* as torch keeps it */

#define FIELD(type, object, name) (*(type *)((char *)(object) + runtime.layout.name))

static inline void *handle_of(PyObject *tensor) { return (char *)tensor + runtime.layout.handle; }

static inline uint64_t item_size(int32_t dtype) {
    static uint8_t known[256];
    uint8_t *size = &known[(uint8_t)dtype];
    if (!*size) *size = (uint8_t)runtime.item_size(dtype);
    return *size;
}

/* Reads the dtype and device, unless some of the tensor's elements lie outside its storage. Asking
 * torch's functions for each of these fields would add a call for each to every launch. */
static inline int read_kind_if_backed(void *handle, TensorKind *kind) {
    void *tensor = *(void **)handle, *storage = FIELD(void *, tensor, storage);
    if (!storage) return DECLINED;
    *kind = FIELD(TensorKind, tensor, kind);
    int64_t rank = FIELD(int64_t, tensor, rank);
    int64_t *sizes = &FIELD(int64_t, tensor, sizes), *strides = &FIELD(int64_t, tensor, strides);
    if (rank > strides - sizes && (runtime.sizes(handle, &sizes) || runtime.strides(handle, &strides)))
        return DECLINED;
    uint64_t end = FIELD(uint64_t, tensor, start) + 1;
    for (int64_t axis = 0; axis < rank; axis++) {
        if (!sizes[axis]) return DONE;
        end += (uint64_t)(sizes[axis] - 1) * (uint64_t)strides[axis];
    }
    return FIELD(void *, storage, data) && end * item_size(kind->dtype) <= FIELD(uint64_t, storage, capacity);
}

/* Whether `tensor` is one, and is known to have its data. */
int is_readable(PyObject *tensor) {
    TensorKind kind;
    return runtime.address && PyObject_TypeCheck(tensor, (PyTypeObject *)PyTuple_GET_ITEM(runtime.tensor_types, 0)) &&
           read_kind_if_backed(handle_of(tensor), &kind);
}

static int read_tensor_by_attributes(Arguments *arguments, PyObject *tensor, TensorKind *kind, void **address) {
    PyObject *missing = PyObject_CallOneArg(runtime.missing_data, tensor);
    PyObject *number = missing == Py_None ? PyObject_CallMethod(tensor, "data_ptr", NULL) : NULL;
    Py_XDECREF(missing);
    PyObject *dtype = number ? PyObject_GetAttrString(tensor, "dtype") : NULL;
    PyObject *device = dtype ? PyObject_CallMethod(tensor, "get_device", NULL) : NULL;
    int status = DECLINED;
    if (device) {
        *address = PyLong_AsVoidPtr(number);
        kind->device_index = (int8_t)PyLong_AsLong(device);
        /* torch's dtypes are singletons that live as long as the process. */
        status = !PyErr_Occurred() && append_tagged(arguments, 'y', &dtype, sizeof dtype);
    }
    Py_XDECREF(number);
    Py_XDECREF(dtype);
    Py_XDECREF(device);
    PyErr_Clear();
    return status;
}

static int read_tensor(Arguments *arguments, PyObject *tensor, int role) {
    TensorKind kind = {0};
    void *address = NULL;
    if (runtime.address) {
        void *handle = handle_of(tensor);
        /* Asking for the address also gives a lazily cloned tensor its own memory. */
        if (!read_kind_if_backed(handle, &kind) || runtime.address(handle, &address)) return DECLINED;
    } else if (!read_tensor_by_attributes(arguments, tensor, &kind, &address)) {
        return DECLINED;
    }
    /* An empty CPU tensor may stand beside GPU ones, so it must not share a key with a full one. */
    char alignment = !address ? 2 : (role & ROLE_ALIGNMENT) && (uintptr_t)address % 16 == 0;
    char packed[4] = {(char)kind.dtype, kind.device_type, kind.device_index, alignment};
    return append_tagged(arguments, 'T', packed, sizeof packed) &&
           append_leaf(arguments, role, (Leaf){LEAF_INTEGER, {.integer = (int64_t)(intptr_t)address}});
}

static int read_integer(Arguments *arguments, int64_t number, int role) {
    char class = (char)((number < INT32_MIN || number > INT32_MAX) | ((role & ROLE_ONE) && number == 1) << 1 |
                        ((role & ROLE_ALIGNMENT) && number % 16 == 0) << 2);
    int status = role & ROLE_VALUE ? append_tagged(arguments, 'I', &number, sizeof number)
                                   : append_tagged(arguments, 'i', &class, 1);
    return status && append_leaf(arguments, role, (Leaf){LEAF_INTEGER, {.integer = number}});
}

static int read_tuple(Arguments *arguments, PyObject *tuple, int role, PyObject *describe, int depth) {
    Py_ssize_t size = PyTuple_GET_SIZE(tuple);
    if (depth == MAX_NESTING || !append_tagged(arguments, '(', &size, sizeof size)) return DECLINED;
    /* Triton specialises a tuple's items even under do_not_specialize. */
    role |= ROLE_ONE | ROLE_ALIGNMENT;
    int status = DONE;
    for (Py_ssize_t i = 0; i < size && status == DONE; i++)
        status = read_argument(arguments, PyTuple_GET_ITEM(tuple, i), role, describe, depth + 1);
    return status;
}

static int read_other(Arguments *arguments, PyObject *value, int role, PyObject *describe) {
    if (!describe) return append_leaf(arguments, role, (Leaf){LEAF_OTHER, {0}});
    PyObject *text = PyObject_CallFunctionObjArgs(describe, value, role & ROLE_VALUE ? Py_True : Py_False, NULL);
    if (!text) return FAILED;
    int status = PyUnicode_Check(text) && append_text(arguments, 'o', text);
    Py_DECREF(text);
    return status && append_leaf(arguments, role, (Leaf){LEAF_OTHER, {0}});
}

static inline int is_plain_tensor(PyObject *value) {
    PyObject *types = runtime.tensor_types;
    for (Py_ssize_t i = 0; types && i < PyTuple_GET_SIZE(types); i++)
        if ((PyObject *)Py_TYPE(value) == PyTuple_GET_ITEM(types, i)) return 1;
    return 0;
}

int read_argument(Arguments *arguments, PyObject *value, int role, PyObject *describe, int depth) {
    if (!(role & ROLE_VALUE) && is_plain_tensor(value)) return read_tensor(arguments, value, role);
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow ? DECLINED : read_integer(arguments, number, role);
    }
    if (value == Py_None)
        return append_key(arguments, "N", 1) && append_leaf(arguments, role, (Leaf){LEAF_INTEGER, {0}});
    if (PyBool_Check(value)) {
        const char *tag = !(role & ROLE_VALUE) ? "b" : value == Py_True ? "1" : "0";
        return append_key(arguments, tag, 1) &&
               append_leaf(arguments, role, (Leaf){LEAF_INTEGER, {.integer = value == Py_True}});
    }
    if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AS_DOUBLE(value);
        return append_tagged(arguments, 'f', &number, role & ROLE_VALUE ? sizeof number : 0) &&
               append_leaf(arguments, role, (Leaf){LEAF_REAL, {.real = number}});
    }
    if (PyUnicode_CheckExact(value))
        return append_text(arguments, 's', value) && append_leaf(arguments, role, (Leaf){LEAF_OTHER, {0}});
    if (PyTuple_CheckExact(value)) return read_tuple(arguments, value, role, describe, depth);
    return read_other(arguments, value, role, describe);
}

int read_grid(PyObject *grid, unsigned sizes[3]) {
    if (!PyTuple_Check(grid) && !PyList_Check(grid)) return DECLINED;
    Py_ssize_t axes = PySequence_Fast_GET_SIZE(grid);
    if (axes < 1 || axes > 3) return DECLINED;
    sizes[1] = sizes[2] = 1;
    for (Py_ssize_t axis = 0; axis < axes; axis++) {
        if (axis >= PySequence_Fast_GET_SIZE(grid)) return DECLINED; /* an __index__ shrank the list */
        PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(grid, axis));
        long long size = PyLong_AsLongLong(item);
        Py_DECREF(item);
        if (size < 0 || size > runtime.grid_limits[axis]) {
            PyErr_Clear();
            return DECLINED;
        }
        sizes[axis] = (unsigned)size;
    }
    return DONE;
}

int read_stream(PyObject *stream, int32_t device, void **handle) {
    if (stream == Py_None && runtime.current_stream) return runtime.current_stream(device, handle) == 0;
    PyObject *number = stream == Py_None         ? PyObject_CallFunction(runtime.stream_of, "i", device)
                       : PyLong_CheckExact(stream) ? Py_NewRef(stream)
                                                   : PyObject_GetAttrString(stream, "cuda_stream");
    *handle = number ? (void *)(uintptr_t)PyLong_AsUnsignedLongLong(number) : NULL;
    Py_XDECREF(number);
    if (!PyErr_Occurred()) return DONE;
    PyErr_Clear();
    return DECLINED;
}
