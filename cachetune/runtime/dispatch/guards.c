/* The guards of core/guards.py, sorted by kind once so that checking them is quick. */
#include "dispatch.h"

/* How many of a dict's newest entries are looked through for the place of a watched one. */
#define MAX_SCANNED 512

typedef enum { DICT_ITEM, CELL, ATTRIBUTE, LENGTH, CONTENTS } Kind;

typedef struct {
    Kind kind;
    PyObject *owner, *name, *expected; /* borrowed from the source */
    PyObject *key;                     /* a dict's own object for the name, if its place is known */
    Py_ssize_t number;                 /* that place, or a length */
} Guard;

/* A guard that has held goes on holding while a word in its owner stays the same. These are kept apart
 * from the guards, because after each call of the driver they have to come into the cache again. */
typedef struct {
    const void *word; /* NULL if it has none, or has yet to hold */
    uint64_t seen;
} Shortcut;

typedef struct {
    PyObject_VAR_HEAD
    PyObject *source;
    Guard *items;
    Shortcut shortcuts[];
} Guards;

static int same_contents(PyObject *container, PyObject *expected) {
    PyObject **items = ((PyTupleObject *)expected)->ob_item, *key, *value;
    Py_ssize_t size = PyTuple_GET_SIZE(expected), position = 0;
    if (PyList_Check(container))
        return PyList_GET_SIZE(container) == size &&
               (!size || memcmp(((PyListObject *)container)->ob_item, items, (size_t)size * sizeof *items) == 0);
    if (PyDict_Check(container)) {
        if (2 * PyDict_GET_SIZE(container) != size) return 0;
        for (Py_ssize_t i = 0; i < size; i += 2)
            if (!PyDict_Next(container, &position, &key, &value) || key != items[i] || value != items[i + 1])
                return 0;
        return 1;
    }
    PyObject *listed = PySequence_List(container);
    int same = listed && same_contents(listed, expected);
    if (!listed) PyErr_Clear();
    Py_XDECREF(listed);
    return same;
}

/* Reading an entry at its old place is quicker than hashing its name. */
static inline PyObject *dict_item(const Guard *guard) {
    PyObject *key, *value;
    Py_ssize_t position = guard->number;
    if (guard->key && PyDict_Next(guard->owner, &position, &key, &value) && key == guard->key) return value;
    return PyDict_GetItemWithError(guard->owner, guard->name);
}

static inline int holds(const Guard *guard) {
    PyObject *owner = guard->owner, *found;
    if (guard->kind == DICT_ITEM) {
        found = dict_item(guard);
    } else if (guard->kind == CONTENTS) {
        return same_contents(owner, guard->expected);
    } else if (guard->kind == LENGTH) {
        Py_ssize_t size = PyList_Check(owner) ? PyList_GET_SIZE(owner) : PyObject_Size(owner);
        if (size < 0) PyErr_Clear();
        return size == guard->number;
    } else if (guard->kind == CELL) {
        found = PyCell_GET(owner);
    } else {
        found = PyObject_GetAttr(owner, guard->name);
        Py_XDECREF(found); /* only its address is compared */
    }
    if (found) return found == guard->expected;
    if (PyErr_Occurred()) PyErr_Clear();
    return guard->expected == Py_None;
}

static inline uint64_t word_at(const void *address) {
    uint64_t word;
    memcpy(&word, address, sizeof word);
    return word;
}

/* Python gives a class a new tag after each change. */
static const void *word_of(const Guard *guard) {
    PyObject *owner = guard->owner;
    if (guard->kind == LENGTH && PyList_Check(owner)) return &((PyVarObject *)owner)->ob_size;
    if (guard->kind == CELL) return &((PyCellObject *)owner)->ob_ref;
    if (guard->kind == ATTRIBUTE && PyType_CheckExact(owner) && PyFunction_Check(guard->expected)) {
        PyTypeObject *type = (PyTypeObject *)owner;
        int is_tagged = _PyType_Lookup(type, guard->name) == guard->expected && type->tp_version_tag;
        return is_tagged ? &type->tp_version_tag : NULL;
    }
    return version_of(owner);
}

int guards_hold(PyObject *guards) {
    Guards *self = (Guards *)guards;
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) {
        Shortcut *shortcut = &self->shortcuts[i];
        if (shortcut->word && word_at(shortcut->word) == shortcut->seen) continue;
        const void *word = word_of(&self->items[i]);
        uint64_t seen = word ? word_at(word) : 0; /* first, since looking an item up can run Python */
        if (!holds(&self->items[i])) return 0;
        *shortcut = (Shortcut){word, seen};
    }
    return 1;
}

static void find_place(Guard *guard) {
    PyObject *key, *value;
    Py_ssize_t position = Py_MAX(0, PyDict_GET_SIZE(guard->owner) - MAX_SCANNED);
    for (int i = 0; i < MAX_SCANNED && !guard->key; i++) {
        guard->number = position;
        if (!PyDict_Next(guard->owner, &position, &key, &value)) return;
        if (value != guard->expected) continue;
        guard->key = Py_NewRef(key);
        if (PyObject_RichCompareBool(key, guard->name, Py_EQ) != 1) Py_CLEAR(guard->key);
        PyErr_Clear();
    }
}

/* Returns whether `fields` is a guard. */
static int read_guard(Guard *guard, PyObject *fields) {
    if (!PyTuple_Check(fields) || PyTuple_GET_SIZE(fields) != 3) return 0;
    PyObject *owner = guard->owner = PyTuple_GET_ITEM(fields, 0);
    PyObject *name = guard->name = PyTuple_GET_ITEM(fields, 1);
    PyObject *expected = guard->expected = PyTuple_GET_ITEM(fields, 2);
    if (name == Py_None && PyTuple_Check(expected)) {
        guard->kind = CONTENTS;
    } else if (name == Py_None) {
        guard->kind = LENGTH;
        guard->number = PyLong_AsSsize_t(expected);
        return guard->number >= 0;
    } else if (PyDict_Check(owner)) {
        guard->kind = DICT_ITEM;
        find_place(guard);
    } else if (PyUnicode_Check(name)) {
        int is_cell = PyCell_Check(owner) && PyUnicode_CompareWithASCIIString(name, "cell_contents") == 0;
        guard->kind = is_cell ? CELL : ATTRIBUTE;
    } else {
        return 0;
    }
    return 1;
}

PyObject *make_guards(PyObject *source) {
    if (!PyTuple_Check(source)) return PyErr_Format(PyExc_TypeError, "malformed guards: they must be a tuple");
    Guards *self = (Guards *)GuardsType.tp_alloc(&GuardsType, PyTuple_GET_SIZE(source));
    if (!self) return NULL;
    self->source = Py_NewRef(source);
    self->items = (Guard *)(self->shortcuts + Py_SIZE(self));
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) {
        if (read_guard(&self->items[i], PyTuple_GET_ITEM(source, i))) continue;
        PyErr_Clear();
        Py_DECREF(self);
        return PyErr_Format(PyExc_TypeError, "malformed guard at position %zd", i);
    }
    return (PyObject *)self;
}

static PyObject *guards_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *source;
    return PyArg_ParseTuple(args, "O", &source) ? make_guards(source) : NULL;
}

static int guards_traverse(Guards *self, visitproc visit, void *arg) {
    Py_VISIT(self->source);
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) Py_VISIT(self->items[i].key);
    return 0;
}

static void guards_dealloc(Guards *self) {
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) Py_CLEAR(self->items[i].key);
    Py_CLEAR(self->source);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *guards_hold_method(PyObject *self, PyObject *unused) { return PyBool_FromLong(guards_hold(self)); }

static PyMethodDef guards_methods[] = {
    {"hold", guards_hold_method, METH_NOARGS, "hold($self, /)\n--\n\nWhether all of them hold."},
    {NULL},
};

PyTypeObject GuardsType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cachetune.runtime.dispatch._dispatch.Guards",
    .tp_doc = "Guards(guards): a tuple of guards, ready to be checked.",
    .tp_basicsize = offsetof(Guards, shortcuts),
    .tp_itemsize = sizeof(Shortcut) + sizeof(Guard),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = guards_new,
    .tp_traverse = (traverseproc)guards_traverse,
    .tp_dealloc = (destructor)guards_dealloc,
    .tp_methods = guards_methods,
};
