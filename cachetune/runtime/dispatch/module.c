/* The extension module. */
#include "dispatch.h"

Runtime runtime;
Names interned;

static PyObject *connect_runtime(PyObject *module, PyObject *args) {
    unsigned long long at[5];
    long long *limits = runtime.grid_limits;
    const char *driver;
    Py_ssize_t driver_size;
    TensorLayout layout;
    PyTypeObject *tensor_type, *parameter_type;
    PyObject *lacks_data, *stream_of, *types, *learn_type, *objects, *learn_object;
    if (!PyArg_ParseTuple(args, "y#K(KKKK)(nnnnnnnnn)(O!O!)OO(O!O)(O!O)(LLL)", &driver, &driver_size, &at[0], &at[1], &at[2],
                          &at[3], &at[4], &layout.handle, &layout.storage, &layout.rank, &layout.sizes, &layout.strides,
                          &layout.start, &layout.kind, &layout.data, &layout.capacity, &PyType_Type, &tensor_type,
                          &PyType_Type, &parameter_type, &lacks_data, &stream_of, &PyDict_Type, &types, &learn_type,
                          &PyDict_Type, &objects, &learn_object, &limits[0], &limits[1], &limits[2]))
        return NULL;
    if (driver_size != sizeof(Driver)) return PyErr_Format(PyExc_ValueError, "wrong number of driver functions");
    memcpy(&runtime.driver, driver, sizeof(Driver));
    runtime.driver.version(&runtime.driver_version);
    runtime.current_stream = (void *)(uintptr_t)at[0];
    runtime.address = (TensorField)(uintptr_t)at[1];
    runtime.sizes = (TensorField)(uintptr_t)at[2];
    runtime.strides = (TensorField)(uintptr_t)at[3];
    runtime.item_size = (void *)(uintptr_t)at[4];
    runtime.layout = layout;
    Py_XSETREF(runtime.tensor_type, (PyTypeObject *)Py_NewRef(tensor_type));
    Py_XSETREF(runtime.parameter_type, (PyTypeObject *)Py_NewRef(parameter_type));
    Py_XSETREF(runtime.lacks_data, Py_NewRef(lacks_data));
    Py_XSETREF(runtime.stream_of, Py_NewRef(stream_of));
    Py_XSETREF(runtime.known_types, Py_NewRef(types));
    Py_XSETREF(runtime.learn_type, Py_NewRef(learn_type));
    Py_XSETREF(runtime.known_objects, Py_NewRef(objects));
    Py_XSETREF(runtime.learn_object, Py_NewRef(learn_object));
    Py_RETURN_NONE;
}

static PyObject *disconnect_runtime(PyObject *module, PyObject *unused) {
    runtime.driver.current_context = NULL;
    memset(runtime.launches, 0, sizeof runtime.launches);
    Py_RETURN_NONE;
}

static PyObject *launches(PyObject *module, PyObject *unused) {
    return Py_BuildValue("KK", runtime.launches[0], runtime.launches[1]);
}

static PyObject *has_data(PyObject *module, PyObject *tensor) { return PyBool_FromLong(is_readable(tensor)); }

static PyMethodDef methods[] = {
    {"connect", connect_runtime, METH_VARARGS,
     "connect($module, driver_functions, stream_function, tensor_functions, tensor_layout, tensor_types, "
     "lacks_data, stream_of, known_types, known_objects, grid_limits, /)\n--\n\nTake the addresses of the driver's and torch's functions."},
    {"disconnect", disconnect_runtime, METH_NOARGS, "disconnect($module, /)\n--\n\nSend every call to Python."},
    {"launches", launches, METH_NOARGS,
     "launches($module, /)\n--\n\nHow many launches of tuned and of plain kernels went straight to the driver."},
    {"speed_up", speed_up, METH_VARARGS,
     "speed_up($module, function, entry, /)\n--\n\nHave calls of a Python method enter C, or with 0 its code again."},
    {"show_call", show_call, METH_O,
     "show_call($module, function, /)\n--\n\nMake this what Bound.__call__ is to those who read it."},
    {"has_data", has_data, METH_O,
     "has_data($module, tensor, /)\n--\n\nTrue if this is a tensor that is known to have its data."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cachetune.runtime.dispatch._dispatch", NULL, -1, methods};

#define INTERN(name) if (!(interned.name = PyUnicode_InternFromString(#name))) return NULL;

PyMODINIT_FUNC PyInit__dispatch(void) {
    EACH_NAME(INTERN)
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &FunctionType) || PyModule_AddType(module, &DispatcherType) ||
                   PyModule_AddType(module, &BoundType) || PyModule_AddType(module, &GuardsType)))
        Py_CLEAR(module);
    return module;
}
