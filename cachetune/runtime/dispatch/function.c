/* A loaded kernel, and the call to the driver. */
#include "dispatch.h"

/* Triton ends every kernel's parameters with two scratch pointers. Kernels that use them are not launched here. */
#define SCRATCH_POINTERS 2

typedef union {
    int64_t wide;
    int32_t narrow;
    uint8_t flag;
    float single;
    double real;
} Parameter;

static int convert(char kind, const Leaf *leaf, Parameter *out) {
    if (kind == 'f' || kind == 'd') {
        double real = leaf->kind == LEAF_REAL ? leaf->real : (double)leaf->integer;
        if (kind == 'f')
            out->single = (float)real;
        else
            out->real = real;
        return leaf->kind != LEAF_OTHER;
    }
    if (leaf->kind != LEAF_INTEGER) return DECLINED;
    if (kind == 'l') {
        out->wide = leaf->integer;
        return DONE;
    }
    if (kind == 'i') {
        out->narrow = (int32_t)leaf->integer;
        return out->narrow == leaf->integer;
    }
    out->flag = (uint8_t)leaf->integer;
    return leaf->integer == 0 || leaf->integer == 1;
}

int launch_function(Function *function, const unsigned sizes[3], void *stream, const Arguments *arguments) {
    Parameter values[MAX_LEAVES + SCRATCH_POINTERS];
    void *pointers[MAX_LEAVES + SCRATCH_POINTERS];
    const char *layout = PyBytes_AS_STRING(function->layout);
    if (PyBytes_GET_SIZE(function->layout) != arguments->leaf_count) return DECLINED;
    int count = 0, status;
    for (Py_ssize_t i = 0; i < arguments->leaf_count; i++)
        if (layout[i] != '-' && !convert(layout[i], &arguments->leaves[i], &values[count++])) return DECLINED;
    for (int i = 0; i < SCRATCH_POINTERS; i++) values[count++].wide = 0;
    for (int i = 0; i < count; i++) pointers[i] = &values[i];
    if (!sizes[0] || !sizes[1] || !sizes[2]) return DONE;
    /* The driver blocks here when its queue is full. */
    Py_BEGIN_ALLOW_THREADS
    status = runtime.launch(function->handle, sizes[0], sizes[1], sizes[2], function->threads, 1, 1,
                            function->shared, stream, pointers, NULL);
    Py_END_ALLOW_THREADS
    if (!status) return DONE;
    const char *text = NULL;
    runtime.error_string(status, &text);
    PyErr_Format(PyExc_RuntimeError, "CUDA error %d at launch: %s", status, text ? text : "unknown error");
    return FAILED;
}

static PyObject *function_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    unsigned long long handle;
    unsigned threads, shared;
    int device;
    PyObject *layout;
    if (!PyArg_ParseTuple(args, "KIIiS", &handle, &threads, &shared, &device, &layout)) return NULL;
    if (!runtime.launch) return PyErr_Format(PyExc_RuntimeError, "connect() has not been called");
    Function *self = (Function *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->handle = (void *)(uintptr_t)handle;
    self->threads = threads;
    self->shared = shared;
    self->device = device;
    self->layout = Py_NewRef(layout);
    return (PyObject *)self;
}

static void function_dealloc(Function *self) {
    Py_XDECREF(self->layout);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *function_launch(Function *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyTuple_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "launch() takes a grid, a stream and a tuple of values");
    Arguments arguments;
    arguments.key_size = arguments.leaf_count = 0;
    unsigned sizes[3];
    void *stream = NULL;
    int status = read_grid(args[0], sizes) && read_stream(args[1], self->device, &stream);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args[2]) && status == DONE; i++)
        status = read_argument(&arguments, PyTuple_GET_ITEM(args[2], i), ROLE_RUNTIME, NULL, 0);
    if (status == DONE) status = launch_function(self, sizes, stream, &arguments);
    return status == FAILED ? NULL : PyBool_FromLong(status);
}

static PyMethodDef function_methods[] = {
    {"launch", (PyCFunction)(void (*)(void))function_launch, METH_FASTCALL,
     "launch($self, grid, stream, values, /)\n--\n\nLaunch with the run-time parameters' values, or return False."},
    {NULL},
};

PyTypeObject FunctionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cachetune.runtime.dispatch._dispatch.Function",
    .tp_doc = "Function(handle, threads, shared, device, layout): a kernel that the driver has loaded.",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = function_new,
    .tp_dealloc = (destructor)function_dealloc,
    .tp_methods = function_methods,
};
