/* Reads tensors, and other objects that stand for memory. */
#include "dispatch.h"

#define DEVICE_CUDA 1

/* A view of a freed storage has its offset for an address. Mirrored in python_keys.py. */
#define LOWEST_TRUSTED (1ull << 40)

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
static inline __attribute__((always_inline)) int read_kind_if_backed(void *handle, TensorKind *kind) {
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
    return runtime.address && PyObject_TypeCheck(tensor, runtime.tensor_type) && read_kind_if_backed(handle_of(tensor), &kind);
}

/* As the value of a tuner's key, a tensor counts by its shape. */
static inline int read_address(Arguments *arguments, PyObject *pointer, Leaf leaf, int role, int depth) {
    /* An empty CPU tensor may stand beside GPU ones, so it must not share a key with a full one. */
    char alignment = !leaf.integer ? 2 : (role & ROLE_ALIGNMENT) && leaf.integer % 16 == 0;
    arguments->indirect += !leaf.tensor;
    TRY(append_key(arguments, &alignment, 1));
    TRY(append_leaf(arguments, role, leaf));
    return role & ROLE_VALUE ? read_attribute(arguments, pointer, interned.shape, ROLE_VALUE, depth) : DONE;
}

static int has_data(PyObject *pointer, uint64_t address) {
    int is_tensor = PyObject_TypeCheck(pointer, runtime.tensor_type);
    if (is_tensor ? is_readable(pointer) : address >= LOWEST_TRUSTED) return DONE;
    PyObject *lacks = PyObject_CallOneArg(runtime.lacks_data, pointer);
    if (!lacks) return decline();
    Py_DECREF(lacks);
    return lacks == Py_False;
}

/* Asks the object for its address and its dtype, as Triton does. */
int read_pointer(Arguments *arguments, PyObject *pointer, int role, int depth) {
    PyObject *number = PyObject_CallMethodNoArgs(pointer, interned.data_ptr);
    uint64_t address = number ? PyLong_AsUnsignedLongLong(number) : 0;
    Py_XDECREF(number);
    if (PyErr_Occurred()) return decline();
    TRY(has_data(pointer, address));
    TRY(append_key(arguments, "P", 1));
    TRY(read_attribute(arguments, pointer, interned.dtype, ROLE_VALUE, depth));
    return read_address(arguments, pointer, (Leaf){LEAF_ADDRESS, -1, .integer = (int64_t)address}, role, depth);
}

/* For a tensor whose class leaves both as torch has them. */
int read_tensor(Arguments *arguments, PyObject *tensor, int role, int depth) {
    if (!runtime.address) return read_pointer(arguments, tensor, role, depth);
    TensorKind kind;
    void *handle = handle_of(tensor), *address;
    /* Asking for the address also gives a lazily cloned tensor its own memory. */
    if (!read_kind_if_backed(handle, &kind) || runtime.address(handle, &address)) return DECLINED;
    TRY(append_tagged(arguments, 'T', &kind, sizeof kind));
    int device = kind.device_type == DEVICE_CUDA ? kind.device_index : -1;
    Leaf leaf = {LEAF_ADDRESS, device, depth ? NULL : tensor, .integer = (intptr_t)address};
    return read_address(arguments, tensor, leaf, role, depth);
}

/* 0 if there is none. */
static uint64_t version_of_state(PyObject *owner, PyObject **state) {
    *state = PyObject_GenericGetDict(owner, NULL);
    if (!*state) PyErr_Clear();
    const uint64_t *version = *state ? version_of(*state) : NULL;
    Py_XDECREF(*state); /* the owner keeps it */
    return version ? *version : 0;
}

/* Saves reading a descriptor twice, if it can change only by an assignment or by its tensor's moving. */
void watch_descriptor(Arguments *arguments, PyObject *descriptor, Leaf *base) {
    PyObject *state;
    uint64_t version = version_of_state(descriptor, &state);
    if (!version || !runtime.address || arguments->watched_count == MAX_MAPS || base->kind != LEAF_ADDRESS) return;
    PyObject *tensor = PyDict_GetItem(state, interned.base);
    PyObject *shape = PyDict_GetItem(state, interned.shape), *strides = PyDict_GetItem(state, interned.strides);
    if (!tensor || !shape || !strides || !PyTuple_Check(shape) || !PyTuple_Check(strides)) return;
    if (!Py_IS_TYPE(tensor, runtime.tensor_type) && !Py_IS_TYPE(tensor, runtime.parameter_type)) return;
    arguments->watched[arguments->watched_count].descriptor = descriptor;
    arguments->watched[arguments->watched_count++].version = version;
    base->tensor = tensor;
    arguments->indirect--;
}

/* Whether Python code may have changed what was read, as a grid that resizes a workspace does. */
int have_moved(const Arguments *arguments) {
    PyObject *state;
    if (arguments->indirect) return 1;
    for (int i = 0; i < arguments->watched_count; i++)
        if (version_of_state(arguments->watched[i].descriptor, &state) != arguments->watched[i].version) return 1;
    for (const Leaf *leaf = arguments->leaves; leaf < arguments->leaves + arguments->leaf_count; leaf++) {
        void *address;
        if (leaf->tensor && (runtime.address(handle_of(leaf->tensor), &address) || (intptr_t)address != leaf->integer)) return 1;
    }
    return 0;
}
