/* Reads a call's values: into a key that selects the binary, and into the numbers that it is passed. */
#include "dispatch.h"

static const Leaf OTHER = {LEAF_OTHER};

static int read_text(Arguments *arguments, PyObject *text, int role) {
    Py_ssize_t size;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &size);
    if (!bytes) return decline();
    return append_tagged(arguments, 's', &size, sizeof size) && append_key(arguments, bytes, size) &&
           append_leaf(arguments, role, OTHER);
}

static int read_huge(Arguments *arguments, PyObject *value, int role) {
    if (!(role & ROLE_RUNTIME)) return read_identity(arguments, value);
    uint64_t number = PyLong_AsUnsignedLongLong(value);
    if (PyErr_Occurred()) return decline();
    uint64_t class = role & ROLE_VALUE ? number : (role & ROLE_ALIGNMENT) && number % 16 == 0;
    return append_tagged(arguments, 'H', &class, sizeof class) &&
           append_leaf(arguments, role, (Leaf){LEAF_HUGE, .integer = (int64_t)number});
}

static inline int read_integer(Arguments *arguments, PyObject *value, int role) {
    int overflow;
    int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) return read_huge(arguments, value, role);
    char class = (char)((number < INT32_MIN || number > INT32_MAX) | ((role & ROLE_ONE) && number == 1) << 1 |
                        ((role & ROLE_ALIGNMENT) && number % 16 == 0) << 2);
    int status = role & ROLE_VALUE ? append_tagged(arguments, 'I', &number, sizeof number)
                                   : append_tagged(arguments, 'i', &class, 1);
    return status && append_leaf(arguments, role, (Leaf){LEAF_INTEGER, .integer = number});
}

static inline int read_real(Arguments *arguments, PyObject *value, int role) {
    double number = PyFloat_AS_DOUBLE(value);
    return append_tagged(arguments, 'f', &number, role & ROLE_VALUE ? sizeof number : 0) &&
           append_leaf(arguments, role, (Leaf){LEAF_REAL, .real = number});
}

/* For an instance of a subclass of int or of float. */
int read_number(Arguments *arguments, PyObject *number, int role) {
    if (PyFloat_Check(number)) return read_real(arguments, number, role);
    return PyLong_Check(number) ? read_integer(arguments, number, role) : DECLINED;
}

/* Reading an item can run Python, which could change a list or a dict. */
int read_items(Arguments *arguments, PyObject *sequence, int role, int depth) {
    if (!PyTuple_Check(sequence) && !PyList_Check(sequence)) return DECLINED;
    Py_ssize_t size = PySequence_Fast_GET_SIZE(sequence);
    int status = append_tagged(arguments, PyTuple_Check(sequence) ? '(' : '[', &size, sizeof size);
    for (Py_ssize_t i = 0; i < size && status == DONE; i++) {
        if (PySequence_Fast_GET_SIZE(sequence) != size) return DECLINED;
        PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(sequence, i));
        status = read_argument(arguments, item, role, depth + 1);
        Py_DECREF(item);
    }
    return status;
}

int read_entries(Arguments *arguments, PyObject *dict, PyObject *skipped, int depth) {
    PyObject *name, *value;
    Py_ssize_t position = 0;
    int status = append_key(arguments, "{", 1);
    while (status == DONE && PyDict_Next(dict, &position, &name, &value)) {
        if (name == skipped) continue;
        Py_INCREF(name), Py_INCREF(value);
        status = read_argument(arguments, name, ROLE_VALUE, depth + 1);
        if (status == DONE) status = read_argument(arguments, value, ROLE_VALUE, depth + 1);
        Py_DECREF(name), Py_DECREF(value);
    }
    return status == DONE ? append_key(arguments, "}", 1) : status;
}

int read_attribute(Arguments *arguments, PyObject *owner, PyObject *name, int role, int depth) {
    PyObject *value = PyObject_GetAttr(owner, name);
    if (!value) return decline();
    int status = read_argument(arguments, value, role, depth + 1);
    Py_DECREF(value);
    return status;
}

int read_argument(Arguments *arguments, PyObject *value, int role, int depth) {
    PyTypeObject *type = Py_TYPE(value);
    if (depth > MAX_NESTING) return DECLINED;
    if (type == runtime.tensor_type || type == runtime.parameter_type) return read_tensor(arguments, value, role, depth);
    if (type == &PyLong_Type) return read_integer(arguments, value, role);
    if (value == Py_None) return append_key(arguments, "N", 1) && append_leaf(arguments, role, (Leaf){LEAF_INTEGER});
    if (type == &PyBool_Type) {
        const char *tag = !(role & ROLE_VALUE) ? "b" : value == Py_True ? "1" : "0";
        return append_key(arguments, tag, 1) &&
               append_leaf(arguments, role, (Leaf){LEAF_INTEGER, .integer = value == Py_True});
    }
    if (type == &PyFloat_Type) return read_real(arguments, value, role);
    if (type == &PyUnicode_Type) return read_text(arguments, value, role);
    if (type == &PyTuple_Type) return read_items(arguments, value, role | ROLE_OF_ITEMS, depth);
    if (type == &PyList_Type && !(role & ROLE_RUNTIME)) return read_items(arguments, value, role, depth);
    if (type == &PyDict_Type && !(role & ROLE_RUNTIME)) return read_entries(arguments, value, NULL, depth);
    return read_by_type(arguments, value, role, depth);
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
    return PyErr_Occurred() ? decline() : DONE;
}
