/* Takes the Python frames out of `kernel[grid](...)`.
 *
 * Dynamo traces these methods and libraries wrap them, so they have to stay Python functions. Each is
 * given another entry point, which does what its code would do, and runs that code in unusual cases. */
#include "dispatch.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *target; /* a dispatcher, or anything with a `run` */
    PyObject *grid;
    char has_dispatcher; /* torch 2.9's Dynamo cannot ask for a kernel's type */
} Bound;

static vectorcallfunc interpret;

static PyObject *attribute_of(PyObject *stolen, PyObject *name) {
    PyObject *found = stolen ? PyObject_GetAttr(stolen, name) : NULL;
    Py_XDECREF(stolen);
    return found;
}

/* The `run` of a kernel that has a tuner or a launcher of its own. A copy of the kernel has its original's. */
static int run_attached(PyObject *kernel, const Call *call, PyObject **result) {
    PyObject *attached = PyObject_GetAttr(kernel, interned._cachetune);
    PyObject *dispatcher = attribute_of(attribute_of(attached, interned.launcher), interned.dispatcher);
    if (!dispatcher) return decline();
    int status = DECLINED;
    if (Py_IS_TYPE(dispatcher, &DispatcherType) && owner_of(dispatcher) == kernel) {
        *result = dispatch(dispatcher, call);
        status = *result ? DONE : FAILED;
    }
    Py_DECREF(dispatcher);
    return status;
}

typedef int (*Run)(PyObject *kernel, const Call *call, PyObject **result);

static inline PyObject *enter(Run run, PyObject *function, PyObject *const *args, size_t flags, PyObject *keywords) {
    PyObject *result = NULL;
    if (PyVectorcall_NARGS(flags) > 0) {
        Call call = call_of(args + 1, PyVectorcall_NARGS(flags) - 1, keywords, NULL);
        if (run(args[0], &call, &result) != DECLINED) return result;
    }
    return interpret(function, args, flags, keywords);
}

static PyObject *enter_attached(PyObject *function, PyObject *const *args, size_t flags, PyObject *keywords) {
    return enter(run_attached, function, args, flags, keywords);
}

static PyObject *enter_layer(PyObject *function, PyObject *const *args, size_t flags, PyObject *keywords) {
    return enter(run_layer, function, args, flags, keywords);
}

static PyObject *enter_subscript(PyObject *function, PyObject *const *args, size_t flags, PyObject *keywords) {
    if (PyVectorcall_NARGS(flags) != 2 || keywords) return interpret(function, args, flags, keywords);
    return bind_grid(args[0], args[1]);
}

static PyObject *call_run(PyObject *run, const Call *call) {
    Py_ssize_t added = call->bound_grid ? 2 : 0, named = added + call->named;
    PyObject *keywords = PyTuple_New(named), *result = NULL;
    PyObject **stack = PyMem_New(PyObject *, (size_t)(1 + call->count + named));
    if (keywords && stack) {
        PyObject *added_names[] = {interned.grid, interned.warmup}, *added_values[] = {call->bound_grid, Py_False};
        for (Py_ssize_t i = 0; i < call->count; i++) stack[1 + i] = call->args[i];
        for (Py_ssize_t i = 0; i < named; i++) {
            PyTuple_SET_ITEM(keywords, i, Py_NewRef(i < added ? added_names[i] : call->names[i - added]));
            stack[1 + call->count + i] = i < added ? added_values[i] : call->values[i - added];
        }
        result = PyObject_Vectorcall(run, stack + 1, (size_t)call->count | PY_VECTORCALL_ARGUMENTS_OFFSET, keywords);
    } else {
        PyErr_NoMemory();
    }
    Py_XDECREF(keywords);
    PyMem_Free(stack);
    return result;
}

/* The entry point of `kernel.run`, if that is a function of its class. It makes no bound method. */
static vectorcallfunc entry_of(PyObject *kernel) {
    PyTypeObject *type = Py_TYPE(kernel);
    PyObject *run = _PyType_Lookup(type, interned.run);
    if (!run || !PyFunction_Check(run) || type->tp_getattro != PyObject_GenericGetAttr || !type->tp_dictoffset) return NULL;
    vectorcallfunc entry = ((PyFunctionObject *)run)->vectorcall;
    PyObject *state = PyObject_GenericGetDict(kernel, NULL);
    int shadowed = state ? PyDict_Contains(state, interned.run) : -1;
    Py_XDECREF(state);
    if (shadowed < 0) PyErr_Clear();
    return shadowed ? NULL : entry;
}

/* Each layer takes kilobytes of the C stack, which Python's recursion limit does not allow for. */
#define MAX_LAYERS 100
static _Thread_local int layers_entered;

/* Does `kernel.run(...)`, whatever that is by now. */
PyObject *run_kernel(PyObject *kernel, const Call *call) {
    vectorcallfunc entry = entry_of(kernel);
    PyObject *result = NULL;
    if (entry == enter_attached && run_attached(kernel, call, &result) != DECLINED) return result;
    if (layers_entered == MAX_LAYERS) return PyErr_Format(PyExc_RecursionError, "a kernel is wrapped over %d times", MAX_LAYERS);
    layers_entered++;
    if (entry != enter_layer || run_layer(kernel, call, &result) == DECLINED) {
        PyObject *run = PyObject_GetAttr(kernel, interned.run);
        result = run ? call_run(run, call) : NULL;
        Py_XDECREF(run);
    }
    layers_entered--;
    return result;
}

PyObject *speed_up(PyObject *module, PyObject *args) {
    /* In the order of methods.py's Entry. */
    vectorcallfunc entries[] = {NULL, enter_attached, enter_layer, enter_subscript};
    PyFunctionObject *function;
    unsigned char which;
    if (!PyArg_ParseTuple(args, "O!b", &PyFunction_Type, &function, &which)) return NULL;
    if (which >= Py_ARRAY_LENGTH(entries)) return PyErr_Format(PyExc_ValueError, "there is no entry %d", which);
    if (!interpret) interpret = function->vectorcall;
    entries[0] = interpret;
#if PY_VERSION_HEX >= 0x030C0000
    PyFunction_SetVectorcall(function, entries[which]);
#else
    function->vectorcall = entries[which];
#endif
    Py_RETURN_NONE;
}

static PyObject *bound_call(PyObject *self, PyObject *const *args, size_t flags, PyObject *keywords) {
    Bound *bound = (Bound *)self;
    Call call = call_of(args, PyVectorcall_NARGS(flags), keywords, bound->grid);
    return bound->has_dispatcher ? dispatch(bound->target, &call) : run_kernel(bound->target, &call);
}

PyObject *bind_grid(PyObject *target, PyObject *grid) {
    Bound *bound = PyObject_GC_New(Bound, &BoundType);
    if (!bound) return NULL;
    bound->vectorcall = bound_call;
    bound->target = Py_NewRef(target);
    bound->grid = Py_NewRef(grid);
    bound->has_dispatcher = Py_IS_TYPE(target, &DispatcherType);
    PyObject_GC_Track(bound);
    return (PyObject *)bound;
}

/* It has no tp_clear: every cycle through it also passes through a dict or an instance. */
static int bound_traverse(Bound *self, visitproc visit, void *arg) {
    Py_VISIT(self->target);
    Py_VISIT(self->grid);
    return 0;
}

static void bound_dealloc(Bound *self) {
    PyObject_GC_UnTrack(self);
    Py_CLEAR(self->target);
    Py_CLEAR(self->grid);
    PyObject_GC_Del(self);
}

/* Calls go on entering bound_call. Only those who look `__call__` up by name find the function. */
PyObject *show_call(PyObject *module, PyObject *function) {
    if (PyDict_SetItemString(BoundType.tp_dict, "__call__", function)) return NULL;
    PyType_Modified(&BoundType);
    Py_RETURN_NONE;
}

static PyMethodDef bound_methods[] = {COPY_METHODS, {NULL}};
static PyMemberDef bound_members[] = {
    {"target", T_OBJECT_EX, offsetof(Bound, target), READONLY},
    {"grid", T_OBJECT_EX, offsetof(Bound, grid), READONLY},
    {"has_dispatcher", T_BOOL, offsetof(Bound, has_dispatcher), READONLY},
    {NULL},
};

PyTypeObject BoundType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cachetune.runtime.dispatch._dispatch.Bound",
    .tp_doc = "A kernel with its grid. Calling it launches.",
    .tp_basicsize = sizeof(Bound),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Bound, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_traverse = (traverseproc)bound_traverse,
    .tp_dealloc = (destructor)bound_dealloc,
    .tp_methods = bound_methods,
    .tp_members = bound_members,
};
