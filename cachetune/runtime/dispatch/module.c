/* The extension module. */
#include "dispatch.h"

Runtime runtime;

static PyObject *connect_runtime(PyObject *module, PyObject *args) {
    unsigned long long at[8];
    long long *limits = runtime.grid_limits;
    TensorLayout layout;
    PyObject *types, *missing_data, *stream_of;
    if (!PyArg_ParseTuple(args, "(KKK)K(KKKK)(nnnnnnnnn)O!OO(LLL)", &at[0], &at[1], &at[2], &at[3], &at[4], &at[5],
                          &at[6], &at[7], &layout.handle, &layout.storage, &layout.rank, &layout.sizes,
                          &layout.strides, &layout.start, &layout.kind, &layout.data, &layout.capacity,
                          &PyTuple_Type, &types, &missing_data, &stream_of, &limits[0], &limits[1], &limits[2]))
        return NULL;
    if (!PyTuple_GET_SIZE(types) || !PyType_Check(PyTuple_GET_ITEM(types, 0)))
        return PyErr_Format(PyExc_TypeError, "tensor_types must start with the base class of tensors");
    runtime.launch = (void *)(uintptr_t)at[0];
    runtime.current_context = (void *)(uintptr_t)at[1];
    runtime.error_string = (void *)(uintptr_t)at[2];
    runtime.current_stream = (void *)(uintptr_t)at[3];
    runtime.address = (TensorField)(uintptr_t)at[4];
    runtime.sizes = (TensorField)(uintptr_t)at[5];
    runtime.strides = (TensorField)(uintptr_t)at[6];
    runtime.item_size = (void *)(uintptr_t)at[7];
    runtime.layout = layout;
    Py_XSETREF(runtime.missing_data, Py_NewRef(missing_data));
    Py_XSETREF(runtime.tensor_types, Py_NewRef(types));
    Py_XSETREF(runtime.stream_of, Py_NewRef(stream_of));
    Py_RETURN_NONE;
}

static PyObject *disconnect_runtime(PyObject *module, PyObject *unused) {
    runtime.current_context = NULL;
    runtime.direct_launches = 0;
    Py_RETURN_NONE;
}

static PyObject *direct_launches(PyObject *module, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(runtime.direct_launches);
}

static PyObject *has_data(PyObject *module, PyObject *tensor) { return PyBool_FromLong(is_readable(tensor)); }

static PyMethodDef methods[] = {
    {"connect", connect_runtime, METH_VARARGS,
     "connect($module, driver_functions, stream_function, tensor_functions, tensor_layout, tensor_types, "
     "missing_data, stream_of, grid_limits, /)\n--\n\nTake the addresses of the driver's and torch's functions."},
    {"disconnect", disconnect_runtime, METH_NOARGS, "disconnect($module, /)\n--\n\nSend every call to Python."},
    {"direct_launches", direct_launches, METH_NOARGS,
     "direct_launches($module, /)\n--\n\nHow many launches went straight to the driver."},
    {"has_data", has_data, METH_O,
     "has_data($module, tensor, /)\n--\n\nTrue if this is a tensor that is known to have its data."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cachetune.runtime.dispatch._dispatch", NULL, -1, methods};

PyMODINIT_FUNC PyInit__dispatch(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &FunctionType) || PyModule_AddType(module, &DispatcherType) ||
                   PyModule_AddType(module, &BoundType) || PyModule_AddType(module, &GuardsType)))
        Py_CLEAR(module);
    return module;
}
