/* A loaded kernel, and the call to the driver. */
#include "dispatch.h"

/* From cuda.h. */
enum { COOPERATIVE = 2, CLUSTER_DIMENSIONS = 4, CLUSTER_POLICY = 5, DEPENDENT_LAUNCH = 6, POLICY_SPREAD = 1 };

typedef struct {
    unsigned grid[3], block[3], shared;
    void *stream;
    const Attribute *attributes;
    unsigned attribute_count;
} LaunchConfig;

/* Gives a new reference to what keeps the memory. */
static PyObject *allocate_scratch(Function *function, const unsigned blocks[3], void *stream, uint64_t *address) {
    PyObject *buffer, *reply = PyObject_CallFunction(function->allocate, "KKK", (unsigned long long)blocks[0] * blocks[1] * blocks[2],
                                                     function->scratch, (unsigned long long)(uintptr_t)stream);
    if (reply && !PyArg_ParseTuple(reply, "OK", &buffer, address)) Py_CLEAR(reply);
    if (reply && !can_reach(*address)) {
        PyErr_SetString(PyExc_ValueError, "the allocator of triton.set_allocator gave memory that the GPU cannot reach");
        Py_CLEAR(reply);
    }
    return reply;
}

static int call_driver(const Function *function, const LaunchConfig *config, void **pointers) {
    const unsigned *grid = config->grid;
    int status;
    /* The driver blocks here when its queue is full. */
    Py_BEGIN_ALLOW_THREADS
    if (config->attribute_count)
        status = runtime.driver.launch_with_attributes(config, function->handle, pointers, NULL);
    else
        status = runtime.driver.launch(function->handle, grid[0], grid[1], grid[2], function->threads, 1, 1,
                                       function->shared, config->stream, pointers, NULL);
    Py_END_ALLOW_THREADS
    if (!status) return DONE;
    const char *text = NULL;
    runtime.driver.error_string(status, &text);
    PyErr_Format(PyExc_RuntimeError, "CUDA error %d at launch: %s", status, text ? text : "unknown error");
    return FAILED;
}

int launch_function(Function *function, const unsigned sizes[3], void *stream, const Arguments *arguments) {
    Parameters parameters;
    LaunchConfig config = {{0}, {function->threads, 1, 1}, function->shared, stream, function->attributes,
                           (unsigned)function->attribute_count};
    for (int axis = 0; axis < 3; axis++)
        if (__builtin_mul_overflow(sizes[axis], function->cluster[axis], &config.grid[axis])) return DECLINED;
    TRY(pack(function, arguments, &parameters));
    if (!sizes[0] || !sizes[1] || !sizes[2]) return DONE;
    if (!function->scratch) return call_driver(function, &config, parameters.pointers);
    PyObject *scratch = allocate_scratch(function, config.grid, stream, &parameters.values[parameters.count]);
    int status = scratch ? call_driver(function, &config, parameters.pointers) : FAILED;
    Py_XDECREF(scratch);
    return status;
}

static int read_map_spec(PyObject *fields, MapSpec *spec) {
    PyObject *block;
    if (!PyArg_Parse(fields, "(iiiO!)", &spec->dtype, &spec->item_size, &spec->swizzle, &PyTuple_Type, &block)) return -1;
    if (PyTuple_GET_SIZE(block) < 1 || PyTuple_GET_SIZE(block) > MAX_RANK) {
        PyErr_Format(PyExc_ValueError, "a tensor map has 1 to %d axes", MAX_RANK);
        return -1;
    }
    spec->rank = (int)PyTuple_GET_SIZE(block);
    for (int axis = 0; axis < spec->rank; axis++)
        spec->block[axis] = (uint32_t)PyLong_AsUnsignedLong(PyTuple_GET_ITEM(block, spec->rank - 1 - axis));
    return PyErr_Occurred() ? -1 : 0;
}

static void set_attributes(Function *self, int dependent, int cooperative) {
    const unsigned *cluster = self->cluster;
    Attribute *next = self->attributes;
    if (dependent) *next++ = (Attribute){DEPENDENT_LAUNCH, {1}};
    if (cooperative) *next++ = (Attribute){COOPERATIVE, {1}};
    if (cluster[0] * cluster[1] * cluster[2] != 1) {
        *next++ = (Attribute){CLUSTER_DIMENSIONS, {cluster[0], cluster[1], cluster[2]}};
        *next++ = (Attribute){CLUSTER_POLICY, {POLICY_SPREAD}};
    }
    self->attribute_count = (int)(next - self->attributes);
}

static PyObject *function_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"", "", "", "", "", "maps", "cluster", "dependent", "cooperative", "scratch", "allocate", NULL};
    unsigned long long handle, scratch = 0;
    unsigned threads, shared, cluster[3] = {1, 1, 1};
    int device, dependent = 0, cooperative = 0;
    PyObject *layout, *maps = NULL, *allocate = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "KIIiS|$O!(III)ppKO", names, &handle, &threads, &shared, &device, &layout,
                                     &PyTuple_Type, &maps, &cluster[0], &cluster[1], &cluster[2], &dependent,
                                     &cooperative, &scratch, &allocate))
        return NULL;
    if (!runtime.driver.launch) return PyErr_Format(PyExc_RuntimeError, "connect() has not been called");
    Function *self = (Function *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->handle = (void *)(uintptr_t)handle;
    self->threads = threads;
    self->shared = shared;
    self->device = device;
    self->layout = Py_NewRef(layout);
    self->scratch = scratch;
    self->allocate = Py_NewRef(allocate);
    memcpy(self->cluster, cluster, sizeof cluster);
    set_attributes(self, dependent, cooperative);
    /* With more maps than there is room for, every launch is declined. */
    self->map_count = maps ? (int)Py_MIN(PyTuple_GET_SIZE(maps), MAX_MAPS) : 0;
    for (int i = 0; self && i < self->map_count; i++)
        if (read_map_spec(PyTuple_GET_ITEM(maps, i), &self->maps[i])) Py_CLEAR(self);
    return (PyObject *)self;
}

static void function_dealloc(Function *self) {
    Py_XDECREF(self->layout);
    Py_XDECREF(self->allocate);
    Py_TYPE(self)->tp_free(self);
}

static int launch_values(Function *self, PyObject *grid, PyObject *given_stream, PyObject *values) {
    Arguments arguments;
    start_reading(&arguments, 0);
    unsigned sizes[3];
    void *stream;
    TRY(read_grid(grid, sizes));
    TRY(read_stream(given_stream, self->device, &stream));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(values); i++)
        TRY(read_argument(&arguments, PyTuple_GET_ITEM(values, i), ROLE_RUNTIME, 0));
    return launch_function(self, sizes, stream, &arguments);
}

static PyObject *function_launch(Function *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyTuple_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "launch() takes a grid, a stream and a tuple of values");
    int status = launch_values(self, args[0], args[1], args[2]);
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
    .tp_doc = "A kernel that the driver has loaded, and how it is launched.",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = function_new,
    .tp_dealloc = (destructor)function_dealloc,
    .tp_methods = function_methods,
};
