/* Shared by the parts of the dispatcher. Neither CUDA's headers nor torch's are needed to build it:
 * Python looks the few functions up at run time and passes their addresses to connect(). */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

#define MAX_PARAMETERS 192
#define MAX_LEAVES 384
#define MAX_KEY_BYTES 4096
#define MAX_NESTING 8

/* What about a parameter's value selects the binary or the winner. Mirrored in dispatcher.py. */
enum { ROLE_RUNTIME = 1, ROLE_VALUE = 2, ROLE_ONE = 4, ROLE_ALIGNMENT = 8 };

/* Helpers return one of these. DECLINED hands the call to Python, which also words the errors. */
enum { FAILED = -1, DECLINED = 0, DONE = 1 };

typedef int32_t (*TensorField)(void *tensor, void *out);

/* Where torch keeps what, in bytes from the start of each object. Mirrored in _torch.py. */
typedef struct {
    Py_ssize_t handle;                                     /* in the Python object */
    Py_ssize_t storage, rank, sizes, strides, start, kind; /* in the tensor that this points to */
    Py_ssize_t data, capacity;                             /* in its storage */
} TensorLayout;

typedef struct {
    int (*launch)(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                  unsigned bz, unsigned shared, void *stream, void **parameters, void **extra);
    int (*current_context)(void **context);
    int (*error_string)(int status, const char **text);
    /* torch's stable C interface. Where these are missing, Python's attributes are read. */
    int32_t (*current_stream)(int32_t device, void **stream);
    TensorField address, sizes, strides;
    size_t (*item_size)(int32_t dtype);
    TensorLayout layout;
    PyObject *tensor_types;
    PyObject *missing_data;
    PyObject *stream_of;
    long long grid_limits[3];
    unsigned long long direct_launches;
} Runtime;

extern Runtime runtime;

/* One run-time argument, after tuples are flattened. */
typedef struct {
    enum { LEAF_INTEGER, LEAF_REAL, LEAF_OTHER } kind;
    union {
        int64_t integer;
        double real;
    };
} Leaf;

typedef struct {
    Py_ssize_t key_size, leaf_count;
    char key[MAX_KEY_BYTES];
    Leaf leaves[MAX_LEAVES];
} Arguments;

typedef struct {
    PyObject_HEAD
    void *handle;
    unsigned threads, shared;
    int32_t device;
    PyObject *layout; /* bytes: how each leaf is passed */
} Function;

extern PyTypeObject FunctionType, DispatcherType, BoundType, GuardsType;

PyObject *make_guards(PyObject *source);
int guards_hold(PyObject *guards);
int is_readable(PyObject *tensor);
int append_key(Arguments *arguments, const void *bytes, Py_ssize_t size);
int read_argument(Arguments *arguments, PyObject *value, int role, PyObject *describe, int depth);
int read_grid(PyObject *grid, unsigned sizes[3]);
int read_stream(PyObject *stream, int32_t device, void **handle);
int launch_function(Function *function, const unsigned sizes[3], void *stream, const Arguments *arguments);
