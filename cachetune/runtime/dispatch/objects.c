/* Reads values of all other types, in the way that values.py has found for each type. */
#include "dispatch.h"

/* The fields of values.py's Known, and its forms. */
enum { SUBJECT, TOKEN, HOLD, FORM, NAMES };
enum { FORM_OBJECT, FORM_RECORD, FORM_NUMBER, FORM_TUPLE, FORM_TENSOR, FORM_POINTER, FORM_WRAPPER, FORM_DESCRIPTOR };

static int still_holds(PyObject *known) {
    PyObject *hold = PyTuple_GET_ITEM(known, HOLD);
    PyObject *answer = hold == Py_None ? Py_NewRef(Py_True) : PyObject_CallNoArgs(hold);
    Py_XDECREF(answer);
    return answer == Py_True;
}

/* Gives a new reference to what `table` has on `subject`, or else to `learn(value)`. */
static PyObject *look_up(PyObject *table, PyObject *subject, PyObject *learn, PyObject *value) {
    PyObject *identity = PyLong_FromVoidPtr(subject);
    PyObject *known = identity ? Py_XNewRef(PyDict_GetItem(table, identity)) : NULL;
    Py_XDECREF(identity);
    if (known && !still_holds(known)) Py_CLEAR(known);
    return known || PyErr_Occurred() ? known : PyObject_CallOneArg(learn, value);
}

static int append_token(Arguments *arguments, PyObject *known) {
    PyObject *token = PyTuple_GET_ITEM(known, TOKEN);
    if (token == Py_None) return !arguments->keyed;
    return append_tagged(arguments, 'o', PyBytes_AS_STRING(token), PyBytes_GET_SIZE(token));
}

int read_identity(Arguments *arguments, PyObject *value) {
    if (!arguments->keyed) return DONE;
    PyObject *known = look_up(runtime.known_objects, value, runtime.learn_object, value);
    if (!known) return FAILED;
    int status = append_token(arguments, known);
    Py_DECREF(known);
    return status;
}

static int read_state(Arguments *arguments, PyObject *value, PyObject *names, int depth) {
    if (!arguments->keyed || !Py_TYPE(value)->tp_dictoffset) return DONE;
    PyObject *state = PyObject_GenericGetDict(value, NULL);
    if (!state) return decline();
    int status = read_entries(arguments, state, PyTuple_GET_SIZE(names) ? PyTuple_GET_ITEM(names, 0) : NULL, depth);
    Py_DECREF(state);
    return status;
}

static int read_sizes(Arguments *arguments, PyObject *descriptor, PyObject *name, int role, int depth) {
    PyObject *sizes = PyObject_GetAttr(descriptor, name);
    if (!sizes) return decline();
    int status = read_items(arguments, sizes, role & ~ROLE_OF_ITEMS, depth);
    Py_DECREF(sizes);
    return status;
}

static int read_padding(Arguments *arguments, PyObject *descriptor, int role, int depth) {
    PyObject *padding = PyObject_GetAttr(descriptor, interned.padding);
    if (!padding) return decline();
    int is_nan = PyUnicode_Check(padding) && PyUnicode_CompareWithASCIIString(padding, "nan") == 0;
    Py_DECREF(padding);
    return read_argument(arguments, is_nan ? Py_True : Py_False, role, depth);
}

/* Its leaves are the address, the shape, the strides, and whether it pads with NaN and rounds to tf32.
 * `names` are its other attributes, which but for the rounding are part of its type. */
static int read_descriptor(Arguments *arguments, PyObject *descriptor, PyObject *names, int role, int depth) {
    Py_ssize_t first = arguments->leaf_count;
    TRY(read_attribute(arguments, descriptor, interned.base, role, depth));
    if (!depth && arguments->leaf_count > first) watch_descriptor(arguments, descriptor, &arguments->leaves[first]);
    TRY(read_sizes(arguments, descriptor, interned.shape, role, depth));
    TRY(read_sizes(arguments, descriptor, interned.strides, role, depth));
    TRY(read_padding(arguments, descriptor, role, depth));
    int has_rounding = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); i++) {
        PyObject *name = PyTuple_GET_ITEM(names, i);
        int is_rounding = name == interned.round_f32_to_tf32;
        TRY(read_attribute(arguments, descriptor, name, is_rounding ? role : ROLE_VALUE, depth));
        has_rounding |= is_rounding;
    }
    return has_rounding ? DONE : read_argument(arguments, Py_False, role, depth);
}

static int is_one(PyObject *number) {
    int overflow;
    return PyLong_Check(number) && PyLong_AsLongLongAndOverflow(number, &overflow) == 1;
}

static int read_form(Arguments *arguments, PyObject *value, PyObject *known, int role, int depth) {
    PyObject *names = PyTuple_GET_ITEM(known, NAMES);
    switch (PyLong_AsLong(PyTuple_GET_ITEM(known, FORM))) {
    case FORM_TENSOR:
        return read_tensor(arguments, value, role, depth);
    case FORM_POINTER:
        return read_pointer(arguments, value, role, depth);
    case FORM_WRAPPER:
        TRY(append_token(arguments, known));
        TRY(read_attribute(arguments, value, interned.dtype, ROLE_VALUE, depth));
        return read_attribute(arguments, value, interned.base, role, depth);
    case FORM_DESCRIPTOR:
        TRY(append_token(arguments, known));
        return read_descriptor(arguments, value, names, role, depth);
    case FORM_TUPLE:
        TRY(append_token(arguments, known));
        TRY(read_items(arguments, value, role | ROLE_OF_ITEMS, depth));
        return read_state(arguments, value, names, depth);
    case FORM_NUMBER:
        /* Triton makes a constexpr of the very object if it is 1. */
        if (role & ROLE_VALUE || is_one(value)) TRY(read_identity(arguments, value));
        return read_number(arguments, value, role);
    case FORM_RECORD:
        TRY(append_token(arguments, known));
        TRY(read_state(arguments, value, names, depth));
        break;
    default:
        TRY(read_identity(arguments, value));
    }
    return append_leaf(arguments, role, (Leaf){LEAF_OTHER});
}

int read_by_type(Arguments *arguments, PyObject *value, int role, int depth) {
    PyObject *known = look_up(runtime.known_types, (PyObject *)Py_TYPE(value), runtime.learn_type, value);
    if (!known) return FAILED;
    int status = read_form(arguments, value, known, role, depth);
    Py_DECREF(known);
    return status;
}
