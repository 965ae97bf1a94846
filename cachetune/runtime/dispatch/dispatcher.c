/* Binds a call's arguments, finds its route and launches. Everything else goes to a Python callback,
 * which launches too and may return the route for the next such call. */
#include "dispatch.h"

/* Past this the table starts again, so that ever-changing key values cannot grow it without bound. */
#define MAX_ROUTES 16384

/* The fields of dispatcher.py's Route. In the table, its guards are a Guards object. */
enum { TARGET, RESULT, CONFIG, CONSTANTS, GUARDS, ROUTE_SIZE };

/* In `indices`, beside the parameters' positions. A kernel's own parameter of that name comes first. */
enum { INDEX_GRID = -1, INDEX_STREAM = -2, INDEX_WARMUP = -3 };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    int plain;
    PyObject *on_miss, *owner;
    PyObject *owner_state; /* its dict, if it has a best_config */
    void *shown;           /* the best_config that it had at this version, and at this tag of its class */
    uint64_t shown_version;
    unsigned shown_tag;
    PyObject *names, *roles, *positional, *defaults;
    PyObject *indices, *table, *guards;
    PyObject *last_key, *last_route; /* saves hashing the key when a call repeats */
} Dispatcher;

typedef struct {
    PyObject *grid, *stream;
    PyObject *given[MAX_PARAMETERS];
    Arguments arguments;
} Binding;

static inline int is_grid(PyObject *name) {
    return name == interned.grid || (!PyUnicode_CHECK_INTERNED(name) && PyUnicode_Compare(name, interned.grid) == 0);
}

static int bind_keyword(Dispatcher *self, const Call *call, Binding *binding, PyObject *name, PyObject *value) {
    if (!call->bound_grid && is_grid(name)) {
        binding->grid = value;
        return DONE;
    }
    PyObject *found = PyDict_GetItemWithError(self->indices, name);
    if (!found) { /* a compile option */
        if (PyErr_Occurred()) return FAILED;
        TRY(append_key(&binding->arguments, "=", 1));
        TRY(read_argument(&binding->arguments, name, ROLE_VALUE, 0));
        return read_argument(&binding->arguments, value, ROLE_VALUE, 0);
    }
    Py_ssize_t index = PyLong_AsSsize_t(found);
    if (index == INDEX_STREAM) {
        binding->stream = value;
    } else if (index == INDEX_WARMUP) {
        return value == Py_False || (value == Py_True && append_key(&binding->arguments, "W", 1));
    } else if (index == INDEX_GRID || binding->given[index]) {
        return DECLINED;
    } else {
        binding->given[index] = value;
    }
    return DONE;
}

static int bind(Dispatcher *self, const Call *call, Binding *binding) {
    Py_ssize_t parameters = PyTuple_GET_SIZE(self->names);
    Arguments *arguments = &binding->arguments;
    if (parameters > MAX_PARAMETERS || call->count > PyBytes_GET_SIZE(self->positional)) return DECLINED;
    memset(binding->given, 0, (size_t)parameters * sizeof(PyObject *));
    const unsigned char *order = (const unsigned char *)PyBytes_AS_STRING(self->positional);
    for (Py_ssize_t i = 0; i < call->count; i++) binding->given[order[i]] = call->args[i];
    TRY(append_key(arguments, &(unsigned char){(unsigned char)call->count}, 1));
    for (Py_ssize_t i = 0; i < call->named; i++) TRY(bind_keyword(self, call, binding, call->names[i], call->values[i]));
    const char *roles = PyBytes_AS_STRING(self->roles);
    for (Py_ssize_t i = 0; i < parameters; i++) {
        PyObject *value = binding->given[i];
        if (!value) {
            TRY(append_key(arguments, "-", 1));
            /* The route knows a constexpr's default. A run-time one has to be passed. */
            if (roles[i] & ROLE_RUNTIME) value = PyDict_GetItem(self->defaults, PyTuple_GET_ITEM(self->names, i));
        }
        if (value) TRY(read_argument(arguments, value, roles[i], 0));
    }
    return binding->grid != NULL;
}

static PyObject *evaluate_grid(Dispatcher *self, const Binding *binding, PyObject *constants) {
    if (PyTuple_CheckExact(binding->grid) || !PyCallable_Check(binding->grid)) return Py_NewRef(binding->grid);
    PyObject *values = PyDict_Copy(constants);
    for (Py_ssize_t i = 0; values && i < PyTuple_GET_SIZE(self->names); i++)
        if (binding->given[i] && PyDict_SetItem(values, PyTuple_GET_ITEM(self->names, i), binding->given[i]))
            Py_CLEAR(values);
    PyObject *grid = values ? PyObject_CallOneArg(binding->grid, values) : NULL;
    Py_XDECREF(values);
    return grid;
}

static int size_grid(Dispatcher *self, const Binding *binding, PyObject *route, unsigned sizes[3]) {
    PyObject *grid = evaluate_grid(self, binding, PyTuple_GET_ITEM(route, CONSTANTS));
    int status = grid ? read_grid(grid, sizes) : FAILED;
    Py_XDECREF(grid);
    return status;
}

/* Calls `function(args, kwargs, grid)`, where grid is None unless it came from kernel[grid]. */
static PyObject *call_python(PyObject *function, const Call *call) {
    PyObject *args = PyTuple_New(call->count), *kwargs = PyDict_New(), *result = NULL;
    int failed = !args || !kwargs;
    for (Py_ssize_t i = 0; !failed && i < call->count; i++) PyTuple_SET_ITEM(args, i, Py_NewRef(call->args[i]));
    for (Py_ssize_t i = 0; !failed && i < call->named; i++) failed = PyDict_SetItem(kwargs, call->names[i], call->values[i]);
    if (!failed && call->rehearsal) failed = PyDict_SetItem(kwargs, interned.warmup, Py_True);
    if (!failed)
        result = PyObject_CallFunctionObjArgs(function, args, kwargs, call->bound_grid ? call->bound_grid : Py_None, NULL);
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return result;
}

static void *current_context(void) {
    void *context = NULL;
    return runtime.driver.current_context && runtime.driver.current_context(&context) == 0 ? context : NULL;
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

static PyObject *miss(Dispatcher *self, const Call *call, PyObject *key, void *context) {
    PyObject *reply = call_python(self->on_miss, call), *result = NULL, *route;
    if (reply && PyArg_ParseTuple(reply, "OO", &result, &route)) {
        int keep = key && route != Py_None && context == current_context();
        result = keep && remember(self, key, route) ? NULL : Py_NewRef(result);
    }
    Py_XDECREF(reply);
    return result;
}

/* A property of that name hears of every launch. */
static int show_config(Dispatcher *self, PyObject *config) {
    const uint64_t *version = version_of(self->owner_state);
    PyTypeObject *type = Py_TYPE(self->owner);
    if (config == self->shown && *version == self->shown_version && type->tp_version_tag == self->shown_tag) return 0;
    if (PyObject_GenericSetAttr(self->owner, interned.best_config, config)) return -1;
    int is_watched = version && !_PyType_Lookup(type, interned.best_config) && type->tp_version_tag;
    self->shown = is_watched ? config : NULL;
    self->shown_version = is_watched ? *version : 0;
    self->shown_tag = type->tp_version_tag;
    return 0;
}

static int hit(Dispatcher *self, const Call *call, Binding *binding, PyObject *route, PyObject **result) {
    PyObject **fields = PySequence_Fast_ITEMS(route), *guards = Py_NewRef(self->guards), *target = fields[TARGET];
    int valid = guards_hold(guards) && guards_hold(fields[GUARDS]);
    Py_DECREF(guards);
    if (!valid) return DECLINED;
    if (self->owner_state && show_config(self, fields[CONFIG])) return FAILED;
    unsigned sizes[3];
    void *stream;
    if (call->rehearsal) {
        TRY(size_grid(self, binding, route, sizes));
    } else if (Py_IS_TYPE(target, &FunctionType)) {
        TRY(size_grid(self, binding, route, sizes));
        /* As in Triton, the binary is chosen before a callable grid runs, and the values are taken after. */
        if (!PyTuple_CheckExact(binding->grid) && have_moved(&binding->arguments)) {
            start_reading(&binding->arguments, 0);
            TRY(bind(self, call, binding));
        }
        TRY(read_stream(binding->stream, ((Function *)target)->device, &stream));
        TRY(launch_function((Function *)target, sizes, stream, &binding->arguments));
        runtime.launches[self->plain]++;
    } else {
        *result = PyTuple_Check(target) ? run_prepared(target, call) : call_python(target, call);
        if (*result != Py_NotImplemented) return *result ? DONE : FAILED;
        Py_CLEAR(*result);
        return DECLINED;
    }
    *result = Py_NewRef(fields[RESULT]);
    return DONE;
}

PyObject *dispatch(PyObject *dispatcher, const Call *call) {
    Dispatcher *self = (Dispatcher *)dispatcher;
    Binding binding;
    binding.grid = call->bound_grid;
    binding.stream = Py_None;
    start_reading(&binding.arguments, 1);
    void *context = current_context();
    append_key(&binding.arguments, &context, sizeof context);
    int status = context ? bind(self, call, &binding) : DECLINED;
    if (status == FAILED) return NULL;
    if (status == DECLINED) return miss(self, call, NULL, NULL);
    PyObject *route, *key = find(self, &binding.arguments, &route), *result = NULL;
    if (!key) return NULL;
    if (!route || hit(self, call, &binding, route, &result) == DECLINED) result = miss(self, call, key, context);
    Py_XDECREF(route);
    Py_DECREF(key);
    return result;
}

PyObject *owner_of(PyObject *dispatcher) { return ((Dispatcher *)dispatcher)->owner; }

static PyObject *dispatcher_call(PyObject *self, PyObject *const *args, size_t flags, PyObject *keywords) {
    Call call = call_of(args, PyVectorcall_NARGS(flags), keywords, NULL);
    return dispatch(self, &call);
}

static int add_index(Dispatcher *self, PyObject *name, Py_ssize_t index) {
    PyObject *number = PyLong_FromSsize_t(index);
    int failed = !number || PyDict_SetItem(self->indices, name, number);
    Py_XDECREF(number);
    return failed;
}

static int index_keywords(Dispatcher *self) {
    int failed = add_index(self, interned.grid, INDEX_GRID) || add_index(self, interned.stream, INDEX_STREAM) ||
                 add_index(self, interned.warmup, INDEX_WARMUP);
    for (Py_ssize_t i = 0; !failed && i < PyTuple_GET_SIZE(self->names); i++)
        failed = add_index(self, PyTuple_GET_ITEM(self->names, i), i);
    return failed;
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *on_miss, *owner, *names, *roles, *positional, *defaults;
    int plain;
    if (!PyArg_ParseTuple(args, "OOpO!SSO!", &on_miss, &owner, &plain, &PyTuple_Type, &names, &roles, &positional,
                          &PyDict_Type, &defaults))
        return NULL;
    int fits = PyBytes_GET_SIZE(roles) == PyTuple_GET_SIZE(names);
    for (Py_ssize_t i = 0; i < PyBytes_GET_SIZE(positional); i++)
        fits &= (unsigned char)PyBytes_AS_STRING(positional)[i] < PyTuple_GET_SIZE(names);
    if (!fits) return PyErr_Format(PyExc_ValueError, "roles and positional must refer to names");
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = dispatcher_call;
    self->plain = plain;
    self->on_miss = Py_NewRef(on_miss);
    self->owner = Py_NewRef(owner);
    self->names = Py_NewRef(names);
    self->roles = Py_NewRef(roles);
    self->positional = Py_NewRef(positional);
    self->defaults = Py_NewRef(defaults);
    PyObject *none = PyTuple_New(0);
    int failed = !none || !(self->indices = PyDict_New()) || !(self->table = PyDict_New()) ||
                 !(self->guards = make_guards(none)) || index_keywords(self);
    Py_XDECREF(none);
    if (!failed && owner != Py_None && !plain) failed = !(self->owner_state = PyObject_GenericGetDict(owner, NULL));
    if (failed) Py_CLEAR(self);
    return (PyObject *)self;
}

/* It has no tp_clear: every cycle through it also passes through a dict or an instance. */
#define EACH_FIELD(apply)                                                                                     \
    apply(self->on_miss); apply(self->owner); apply(self->names); apply(self->roles); apply(self->positional); \
    apply(self->defaults); apply(self->indices); apply(self->table); apply(self->guards);                      \
    apply(self->owner_state); apply(self->last_key); apply(self->last_route)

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

static PyObject *dispatcher_rehearse(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    Call call = call_of(args, count, keywords, NULL);
    call.rehearsal = 1;
    return dispatch(self, &call);
}

static PyMethodDef dispatcher_methods[] = {
    COPY_METHODS,
    {"bind", bind_grid, METH_O, "bind($self, grid, /)\n--\n\nThe callable that kernel[grid] gives."},
    {"rehearse", (PyCFunction)(void (*)(void))dispatcher_rehearse, METH_FASTCALL | METH_KEYWORDS,
     "rehearse($self, /, **kwargs)\n--\n\nLaunch nothing. Without a route that fits, the callback gets a warmup."},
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
