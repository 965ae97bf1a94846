/* Runs heuristics and a config's hook on arguments that are bound once, and passes the call on. */
#include "dispatch.h"

/* The fields of repeats.py's Prepared. */
enum { POSITIONAL, CONFIG, SUPPLIED, HOOK, REHEARSES, LAYERS, INNER, UNEDITED };

/* Adds the call's arguments to `known` by name, in the order in which Triton would. */
static int bind_by_name(PyObject *known, PyObject *const *positional, const Call *call) {
    for (Py_ssize_t i = 0; i < call->count; i++)
        if (PyDict_SetItem(known, positional[i], call->args[i])) return -1;
    if (call->bound_grid && PyDict_SetItem(known, interned.grid, call->bound_grid)) return -1;
    if (call->bound_grid && PyDict_SetItem(known, interned.warmup, Py_False)) return -1;
    for (Py_ssize_t i = 0; i < call->named; i++)
        if (PyDict_SetItem(known, call->names[i], call->values[i])) return -1;
    return 0;
}

static PyObject *call_on_copy(PyObject *function, PyObject *known) {
    PyObject *copy = PyDict_Copy(known);
    PyObject *result = copy ? PyObject_CallOneArg(function, copy) : NULL;
    Py_XDECREF(copy);
    return result;
}

static int derive(PyObject *heuristics, PyObject *known) {
    PyObject *name, *heuristic;
    Py_ssize_t position = 0;
    int failed = 0;
    while (!failed && PyDict_Next(heuristics, &position, &name, &heuristic)) {
        Py_INCREF(name), Py_INCREF(heuristic);
        PyObject *value = call_on_copy(heuristic, known);
        failed = !value || PyDict_SetItem(known, name, value);
        Py_DECREF(name), Py_DECREF(heuristic), Py_XDECREF(value);
    }
    return failed;
}

/* Passes `call` to `next`, with the entries of `known` that follow its positional arguments as keywords. */
static PyObject *pass_on(PyObject *(*next)(PyObject *, const Call *), PyObject *target, Call call, PyObject *known) {
    PyObject *names[MAX_KEYWORDS], *values[MAX_KEYWORDS], *name, *value;
    Py_ssize_t position = 0;
    call.names = names, call.values = values, call.named = 0;
    for (Py_ssize_t i = 0; PyDict_Next(known, &position, &name, &value); i++) {
        if (i < call.count) continue;
        if (call.named == MAX_KEYWORDS || !PyUnicode_Check(name))
            return PyErr_Format(PyExc_TypeError, "heuristics must give at most %d values, named by strings", MAX_KEYWORDS);
        names[call.named] = name, values[call.named++] = value;
    }
    return next(target, &call);
}

/* Whether the call is a usual one, to which no heuristic gives a second value for a positional argument. */
static int is_usual(PyObject *known, PyObject *heuristics, PyObject *positional, const Call *call) {
    Py_ssize_t size = PyDict_GET_SIZE(known), position = 0;
    if (size != call->count + call->named + (call->bound_grid ? 2 : 0) || size + PyDict_GET_SIZE(heuristics) > MAX_KEYWORDS) return 0;
    PyObject *name, *heuristic;
    while (PyDict_Next(heuristics, &position, &name, &heuristic)) {
        if (!PyUnicode_CheckExact(name)) return 0;
        Py_ssize_t place = PyDict_GetItem(known, name) ? PySequence_Index(positional, name) : -1;
        PyErr_Clear();
        if (place >= 0 && place < call->count) return 0;
    }
    return 1;
}

static int run_with(PyObject *layer, PyObject *heuristics, PyObject *positional, const Call *call, PyObject **result) {
    if (!PyDict_CheckExact(heuristics) || !PyList_Check(positional) || PyList_GET_SIZE(positional) < call->count) return DECLINED;
    for (Py_ssize_t i = 0; i < call->count; i++)
        if (!PyUnicode_CheckExact(PyList_GET_ITEM(positional, i))) return DECLINED;
    PyObject *known = PyDict_New(), *kernel = NULL;
    int status = !known || bind_by_name(known, PySequence_Fast_ITEMS(positional), call) ? FAILED : DONE;
    if (status == DONE) status = is_usual(known, heuristics, positional, call);
    if (status == DONE) {
        kernel = derive(heuristics, known) ? NULL : PyObject_GetAttr(layer, interned.fn);
        *result = kernel ? pass_on(run_kernel, kernel, (Call){.args = call->args, .count = call->count}, known) : NULL;
        status = *result ? DONE : FAILED;
    }
    Py_XDECREF(kernel), Py_XDECREF(known);
    return status;
}

/* The `run` of a triton.heuristics. It declines, if at all, before any heuristic has run. */
int run_layer(PyObject *layer, const Call *call, PyObject **result) {
    PyObject *heuristics = PyObject_GetAttr(layer, interned.values);
    PyObject *positional = heuristics ? PyObject_GetAttr(layer, interned.arg_names) : NULL;
    int status = positional ? run_with(layer, heuristics, positional, call, result) : decline();
    Py_XDECREF(heuristics), Py_XDECREF(positional);
    return status;
}

static PyObject *derive_and_dispatch(PyObject **fields, PyObject *known, PyObject *stream, int rehearsal) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(fields[LAYERS]); i++)
        if (derive(PyTuple_GET_ITEM(fields[LAYERS], i), known)) return NULL;
    if (stream && PyDict_SetItem(known, interned.stream, stream)) return NULL;
    return pass_on(dispatch, fields[INNER], (Call){.rehearsal = rehearsal}, known);
}

static int run_hook(PyObject **fields, PyObject *known) {
    if (fields[REHEARSES] == Py_True) {
        PyObject *copy = PyDict_Copy(known), *reply = copy ? derive_and_dispatch(fields, copy, NULL, 1) : NULL;
        Py_XDECREF(copy), Py_XDECREF(reply);
        if (!reply || reply == Py_NotImplemented) return reply ? DECLINED : FAILED;
    }
    PyObject *result = call_on_copy(fields[HOOK], known);
    Py_XDECREF(result);
    PyObject *unedited = result ? PyObject_CallNoArgs(fields[UNEDITED]) : NULL;
    Py_XDECREF(unedited);
    if (unedited != Py_False) return unedited ? DONE : FAILED;
    PyObject *edited = PyObject_CallMethodNoArgs(fields[CONFIG], interned.all_kwargs);
    int status = edited && !PyDict_Update(known, edited) ? DONE : FAILED;
    Py_XDECREF(edited);
    return status;
}

static PyObject *run_on_known(PyObject **fields, const Call *call, PyObject *known) {
    if (PyDict_SetItem(known, interned.warmup, Py_False)) return NULL;
    if (bind_by_name(known, PySequence_Fast_ITEMS(fields[POSITIONAL]), call) || PyDict_Update(known, fields[SUPPLIED])) return NULL;
    PyObject *stream = PyDict_GetItem(known, interned.stream); /* the caller keeps it alive */
    if (stream && PyDict_DelItem(known, interned.stream)) return NULL;
    int status = fields[HOOK] == Py_None ? DONE : run_hook(fields, known);
    if (status != DONE) return status == DECLINED ? Py_NewRef(Py_NotImplemented) : NULL;
    return derive_and_dispatch(fields, known, stream, 0);
}

/* Does what `prepared.run` does. */
PyObject *run_prepared(PyObject *prepared, const Call *call) {
    PyObject **fields = PySequence_Fast_ITEMS(prepared);
    if (PyTuple_GET_SIZE(fields[POSITIONAL]) != call->count) Py_RETURN_NOTIMPLEMENTED;
    PyObject *known = PyDict_New();
    PyObject *result = known ? run_on_known(fields, call, known) : NULL;
    Py_XDECREF(known);
    return result;
}
