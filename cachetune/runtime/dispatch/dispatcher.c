/* Binds a call's arguments, finds its route and launches. Everything else goes to a Python callback,
 * which launches too and may return the route for the next such call. */
#include "dispatch.h"
#include <stddef.h>

/* Past this the table starts again, so that ever-changing key values cannot grow it without bound. */
#define MAX_ROUTES 16384

/* The fields of dispatcher.py's Route. In the table, its guards are a Guards object. */
enum { TARGET, RESULT, CONFIG, CONSTANTS, GUARDS, ROUTE_SIZE };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *on_miss, *describe, *owner;
    PyObject *names, *roles, *positional, *defaults;
    PyObject *indices, *table, *guards;
    PyObject *best_config;           /* the interned name */
    PyObject *last_key, *last_route; /* saves hashing the key when a call repeats */
} Dispatcher;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    Dispatcher *dispatcher;
    PyObject *grid;
} Bound;

typedef struct {
    PyObject *const *args;
    Py_ssize_t count;
    PyObject *keywords;
    PyObject *bound_grid; /* from kernel[grid]; NULL for run() */
    PyObject *grid, *stream;
    PyObject *given[MAX_PARAMETERS];
} Call;

static inline int is_named(PyObject *name, const char *text) {
    return PyUnicode_CompareWithASCIIString(name, text) == 0;
}

static int bind_keyword(Dispatcher *self, Call *call, Arguments *arguments, PyObject *name, PyObject *value) {
    PyObject *index = PyDict_GetItemWithError(self->indices, name);
    if (!call->bound_grid && is_named(name, "grid")) {
        call->grid = value;
    } else if (index) {
        PyObject **slot = &call->given[PyLong_AsSsize_t(index)];
        if (*slot) return DECLINED;
        *slot = value;
    } else if (PyErr_Occurred()) {
        return FAILED;
    } else if (is_named(name, "stream")) {
        call->stream = value;
    } else if (is_named(name, "warmup")) {
        return value == Py_False;
    } else {
        int status = append_key(arguments, "=", 1);
        if (status == DONE) status = read_argument(arguments, name, ROLE_VALUE, self->describe, 0);
        return status == DONE ? read_argument(arguments, value, ROLE_VALUE, self->describe, 0) : status;
    }
    return DONE;
}

static int bind(Dispatcher *self, Call *call, Arguments *arguments) {
    Py_ssize_t parameters = PyTuple_GET_SIZE(self->names);
    if (parameters > MAX_PARAMETERS || call->count > PyBytes_GET_SIZE(self->positional)) return DECLINED;
    memset(call->given, 0, (size_t)parameters * sizeof(PyObject *));
    const unsigned char *order = (const unsigned char *)PyBytes_AS_STRING(self->positional);
    for (Py_ssize_t i = 0; i < call->count; i++) call->given[order[i]] = call->args[i];
    int status = DONE;
    for (Py_ssize_t i = 0; call->keywords && i < PyTuple_GET_SIZE(call->keywords) && status == DONE; i++)
        status = bind_keyword(self, call, arguments, PyTuple_GET_ITEM(call->keywords, i), call->args[call->count + i]);
    const char *roles = PyBytes_AS_STRING(self->roles);
    for (Py_ssize_t i = 0; i < parameters && status == DONE; i++) {
        PyObject *value = call->given[i];
        if (!value) {
            status = append_key(arguments, "-", 1);
            /* The route knows a constexpr's default. A run-time one has to be passed. */
            if (roles[i] & ROLE_RUNTIME) value = PyDict_GetItem(self->defaults, PyTuple_GET_ITEM(self->names, i));
        }
        if (value && status == DONE) status = read_argument(arguments, value, roles[i], self->describe, 0);
    }
    return status == DONE && !call->grid ? DECLINED : status;
}

static PyObject *evaluate_grid(Dispatcher *self, Call *call, PyObject *constants) {
    if (!PyCallable_Check(call->grid)) return Py_NewRef(call->grid);
    PyObject *values = PyDict_Copy(constants);
    for (Py_ssize_t i = 0; values && i < PyTuple_GET_SIZE(self->names); i++)
        if (call->given[i] && PyDict_SetItem(values, PyTuple_GET_ITEM(self->names, i), call->given[i]))
            Py_CLEAR(values);
    PyObject *grid = values ? PyObject_CallOneArg(call->grid, values) : NULL;
    Py_XDECREF(values);
    return grid;
}

static int launch_route(Dispatcher *self, Call *call, Arguments *arguments, PyObject *route) {
    Function *function = (Function *)PyTuple_GET_ITEM(route, TARGET);
    PyObject *grid = evaluate_grid(self, call, PyTuple_GET_ITEM(route, CONSTANTS));
    if (!grid) return FAILED;
    unsigned sizes[3];
    void *stream = NULL;
    int status = read_grid(grid, sizes) && read_stream(call->stream, function->device, &stream);
    Py_DECREF(grid);
    if (status == DONE) status = launch_function(function, sizes, stream, arguments);
    if (status == DONE) runtime.direct_launches++;
    return status;
}

/* Calls `function(args, kwargs, grid)`, where grid is None unless it came from kernel[grid]. */
static PyObject *call_python(PyObject *function, Call *call) {
    PyObject *args = PyTuple_New(call->count), *kwargs = PyDict_New(), *result = NULL;
    int failed = !args || !kwargs;
    for (Py_ssize_t i = 0; !failed && i < call->count; i++) PyTuple_SET_ITEM(args, i, Py_NewRef(call->args[i]));
    for (Py_ssize_t i = 0; !failed && call->keywords && i < PyTuple_GET_SIZE(call->keywords); i++)
        failed = PyDict_SetItem(kwargs, PyTuple_GET_ITEM(call->keywords, i), call->args[call->count + i]);
    if (!failed)
        result = PyObject_CallFunctionObjArgs(function, args, kwargs, call->bound_grid ? call->bound_grid : Py_None, NULL);
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return result;
}

static void *current_context(void) {
    void *context = NULL;
    return runtime.current_context && runtime.current_context(&context) == 0 ? context : NULL;
}

static void set_last(Dispatcher *self, PyObject *key, PyObject *route) {
    PyObject *old_key = self->last_key, *old_route = self->last_route;
    self->last_key = Py_XNewRef(key);
    self->last_route = Py_XNewRef(route);
    Py_XDECREF(old_key);
    Py_XDECREF(old_route);
}

/* Gives new references to the call's key and to its route, if it has one. */
static PyObject *find(Dispatcher *self, const Arguments *arguments, PyObject **route) {
    PyObject *key = self->last_key;
    if (key && PyBytes_GET_SIZE(key) == arguments->key_size &&
        memcmp(PyBytes_AS_STRING(key), arguments->key, (size_t)arguments->key_size) == 0) {
        *route = Py_NewRef(self->last_route);
        return Py_NewRef(key);
    }
    key = PyBytes_FromStringAndSize(arguments->key, arguments->key_size);
    *route = key ? Py_XNewRef(PyDict_GetItem(self->table, key)) : NULL;
    if (*route) set_last(self, key, *route);
    return key;
}

static int remember(Dispatcher *self, PyObject *key, PyObject *route) {
    if (!PyTuple_Check(route) || PyTuple_GET_SIZE(route) != ROUTE_SIZE ||
        !PyDict_Check(PyTuple_GET_ITEM(route, CONSTANTS))) {
        PyErr_SetString(PyExc_TypeError, "the callback gave a malformed route");
        return -1;
    }
    PyObject **fields = ((PyTupleObject *)route)->ob_item, *guards = make_guards(fields[GUARDS]);
    if (!guards) return -1;
    PyObject *kept = PyTuple_Pack(ROUTE_SIZE, fields[TARGET], fields[RESULT], fields[CONFIG], fields[CONSTANTS], guards);
    Py_DECREF(guards);
    if (!kept) return -1;
    if (PyDict_GET_SIZE(self->table) >= MAX_ROUTES) PyDict_Clear(self->table);
    int status = PyDict_SetItem(self->table, key, kept);
    Py_DECREF(kept);
    set_last(self, NULL, NULL);
    return status;
}

static PyObject *miss(Dispatcher *self, Call *call, PyObject *key, void *context) {
    PyObject *reply = call_python(self->on_miss, call), *result = NULL, *route;
    if (reply && PyArg_ParseTuple(reply, "OO", &result, &route)) {
        int keep = key && route != Py_None && context == current_context();
        result = keep && remember(self, key, route) ? NULL : Py_NewRef(result);
    }
    Py_XDECREF(reply);
    return result;
}

static int hit(Dispatcher *self, Call *call, Arguments *arguments, PyObject *route, PyObject **result) {
    PyObject *guards = Py_NewRef(self->guards), *target = PyTuple_GET_ITEM(route, TARGET);
    int valid = guards_hold(guards) && guards_hold(PyTuple_GET_ITEM(route, GUARDS));
    Py_DECREF(guards);
    if (!valid) return DECLINED;
    PyObject *config = PyTuple_GET_ITEM(route, CONFIG);
    if (self->owner != Py_None && PyObject_GenericSetAttr(self->owner, self->best_config, config)) return FAILED;
    if (!Py_IS_TYPE(target, &FunctionType)) {
        *result = call_python(target, call);
        return *result ? DONE : FAILED;
    }
    int status = launch_route(self, call, arguments, route);
    if (status == DONE) *result = Py_NewRef(PyTuple_GET_ITEM(route, RESULT));
    return status;
}

static PyObject *dispatch(Dispatcher *self, PyObject *grid, PyObject *const *args, size_t flags, PyObject *keywords) {
    Call call;
    call.args = args;
    call.count = PyVectorcall_NARGS(flags);
    call.keywords = keywords;
    call.bound_grid = call.grid = grid;
    call.stream = Py_None;
    Arguments arguments;
    arguments.key_size = arguments.leaf_count = 0;
    void *context = current_context();
    append_key(&arguments, &context, sizeof context);
    int status = context ? bind(self, &call, &arguments) : DECLINED;
    if (status == FAILED) return NULL;
    if (status == DECLINED) return miss(self, &call, NULL, NULL);
    PyObject *route, *key = find(self, &arguments, &route), *result = NULL;
    if (!key) return NULL;
    if (!route || hit(self, &call, &arguments, route, &result) == DECLINED) result = miss(self, &call, key, context);
    Py_XDECREF(route);
    Py_DECREF(key);
    return result;
}

static PyObject *dispatcher_call(PyObject *self, PyObject *const *args, size_t flags, PyObject *keywords) {
    return dispatch((Dispatcher *)self, NULL, args, flags, keywords);
}

static PyObject *bound_call(PyObject *self, PyObject *const *args, size_t flags, PyObject *keywords) {
    return dispatch(((Bound *)self)->dispatcher, ((Bound *)self)->grid, args, flags, keywords);
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *on_miss, *describe, *owner, *names, *roles, *positional, *defaults;
    if (!PyArg_ParseTuple(args, "OOOO!SSO!", &on_miss, &describe, &owner, &PyTuple_Type, &names,
                          &roles, &positional, &PyDict_Type, &defaults))
        return NULL;
    int fits = PyBytes_GET_SIZE(roles) == PyTuple_GET_SIZE(names);
    for (Py_ssize_t i = 0; i < PyBytes_GET_SIZE(positional); i++)
        fits &= (unsigned char)PyBytes_AS_STRING(positional)[i] < PyTuple_GET_SIZE(names);
    if (!fits) return PyErr_Format(PyExc_ValueError, "roles and positional must refer to names");
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = dispatcher_call;
    self->on_miss = Py_NewRef(on_miss);
    self->describe = Py_NewRef(describe);
    self->owner = Py_NewRef(owner);
    self->names = Py_NewRef(names);
    self->roles = Py_NewRef(roles);
    self->positional = Py_NewRef(positional);
    self->defaults = Py_NewRef(defaults);
    PyObject *none = PyTuple_New(0);
    int failed = !none || !(self->indices = PyDict_New()) || !(self->table = PyDict_New()) ||
                 !(self->guards = make_guards(none)) || !(self->best_config = PyUnicode_InternFromString("best_config"));
    Py_XDECREF(none);
    for (Py_ssize_t i = 0; !failed && i < PyTuple_GET_SIZE(names); i++) {
        PyObject *index = PyLong_FromSsize_t(i);
        failed = !index || PyDict_SetItem(self->indices, PyTuple_GET_ITEM(names, i), index);
        Py_XDECREF(index);
    }
    if (failed) Py_CLEAR(self);
    return (PyObject *)self;
}

/* Neither type has a tp_clear: every cycle through them also passes through a dict or an instance. */
#define EACH_FIELD(apply)                                                                                  \
    apply(self->on_miss); apply(self->describe); apply(self->owner); apply(self->names); apply(self->roles); \
    apply(self->positional); apply(self->defaults); apply(self->indices); apply(self->table);               \
    apply(self->guards); apply(self->best_config); apply(self->last_key); apply(self->last_route)

static int dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg) {
    EACH_FIELD(Py_VISIT);
    return 0;
}

static void dispatcher_dealloc(Dispatcher *self) {
    PyObject_GC_UnTrack(self);
    EACH_FIELD(Py_CLEAR);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *dispatcher_reset(Dispatcher *self, PyObject *source) {
    PyObject *guards = make_guards(source);
    if (!guards) return NULL;
    PyObject *previous = self->guards;
    self->guards = guards;
    PyDict_Clear(self->table);
    set_last(self, NULL, NULL);
    Py_DECREF(previous);
    Py_RETURN_NONE;
}

static PyObject *dispatcher_bind(Dispatcher *self, PyObject *grid) {
    Bound *bound = PyObject_GC_New(Bound, &BoundType);
    if (!bound) return NULL;
    bound->vectorcall = bound_call;
    bound->dispatcher = (Dispatcher *)Py_NewRef(self);
    bound->grid = Py_NewRef(grid);
    PyObject_GC_Track(bound);
    return (PyObject *)bound;
}

static int bound_traverse(Bound *self, visitproc visit, void *arg) {
    Py_VISIT(self->dispatcher);
    Py_VISIT(self->grid);
    return 0;
}

static void bound_dealloc(Bound *self) {
    PyObject_GC_UnTrack(self);
    Py_CLEAR(self->dispatcher);
    Py_CLEAR(self->grid);
    PyObject_GC_Del(self);
}

/* Like functions, both types are their own copies. */
static PyObject *itself(PyObject *self, PyObject *unused) { return Py_NewRef(self); }

#define COPY_METHODS                                              \
    {"__copy__", itself, METH_NOARGS, "__copy__($self, /)\n--\n\n"}, \
    {"__deepcopy__", itself, METH_O, "__deepcopy__($self, memo, /)\n--\n\n"}

static PyMethodDef bound_methods[] = {COPY_METHODS, {NULL}};

static PyMethodDef dispatcher_methods[] = {
    COPY_METHODS,
    {"bind", (PyCFunction)dispatcher_bind, METH_O, "bind($self, grid, /)\n--\n\nThe callable that kernel[grid] gives."},
    {"reset", (PyCFunction)dispatcher_reset, METH_O,
     "reset($self, guards, /)\n--\n\nDrop every route; later ones need these guards."},
    {NULL},
};

PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cachetune.runtime.dispatch._dispatch.Dispatcher",
    .tp_doc = "Launch the kernel: run(*args, grid, stream=None, **kwargs).",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = dispatcher_new,
    .tp_traverse = (traverseproc)dispatcher_traverse,
    .tp_dealloc = (destructor)dispatcher_dealloc,
    .tp_methods = dispatcher_methods,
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
};
