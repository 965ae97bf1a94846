/* Shared by the parts of the dispatcher. Neither CUDA's headers nor torch's are needed to build it:
 * Python looks the few functions up at run time and passes their addresses to connect(). */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_PARAMETERS 192
#define MAX_KEYWORDS 256
#define MAX_LEAVES 384
#define MAX_KEY_BYTES 4096
#define MAX_NESTING 8
#define MAX_MAPS 32
#define MAX_RANK 5

/* What about a parameter's value selects the binary or the winner. Mirrored in values.py. */
enum { ROLE_RUNTIME = 1, ROLE_VALUE = 2, ROLE_ONE = 4, ROLE_ALIGNMENT = 8 };

/* Triton specialises a tuple's items even under do_not_specialize. */
#define ROLE_OF_ITEMS (ROLE_ONE | ROLE_ALIGNMENT)

/* Helpers return one of these. DECLINED hands the call to Python, which also words the errors. */
enum { FAILED = -1, DECLINED = 0, DONE = 1 };

#define TRY(step)                          \
    do {                                   \
        int outcome = (step);              \
        if (outcome != DONE) return outcome; \
    } while (0)

/* After a call into Python has raised. The slow path will meet the same error, and can explain it. */
static inline int decline(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return FAILED;
    PyErr_Clear();
    return DECLINED;
}

#define EACH_NAME(apply)                                                                              \
    apply(_cachetune) apply(all_kwargs) apply(arg_names) apply(base) apply(best_config) apply(data_ptr) \
    apply(dispatcher) apply(dtype) apply(fn) apply(grid) apply(launcher) apply(padding)                 \
    apply(round_f32_to_tf32) apply(run) apply(shape) apply(stream) apply(strides) apply(values) apply(warmup)

#define DECLARE_NAME(name) PyObject *name;
typedef struct {
    EACH_NAME(DECLARE_NAME)
} Names;

extern Names interned;

typedef int32_t (*TensorField)(void *tensor, void *out);

/* Where torch keeps what, in bytes from the start of each object. Mirrored in _torch/. */
typedef struct {
    Py_ssize_t handle;                                     /* in the Python object */
    Py_ssize_t storage, rank, sizes, strides, start, kind; /* in the tensor that this points to */
    Py_ssize_t data, capacity;                             /* in its storage */
} TensorLayout;

/* In the order of native.py's list. */
typedef struct {
    int (*launch)(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                  unsigned bz, unsigned shared, void *stream, void **parameters, void **extra);
    int (*launch_with_attributes)(const void *config, void *function, void **parameters, void **extra);
    int (*encode_map)(void *map, int dtype, unsigned rank, void *address, const uint64_t *sizes,
                      const uint64_t *strides, const uint32_t *block, const uint32_t *steps, int interleave,
                      int swizzle, int promotion, int fill);
    int (*pointer_attribute)(void *out, int attribute, uint64_t address);
    int (*current_context)(void **context);
    int (*error_string)(int status, const char **text);
    int (*version)(int *version);
} Driver;

typedef struct {
    Driver driver;
    int driver_version;
    /* torch's stable C interface. Where these are missing, Python's attributes are read. */
    int32_t (*current_stream)(int32_t device, void **stream);
    TensorField address, sizes, strides;
    size_t (*item_size)(int32_t dtype);
    TensorLayout layout;
    PyTypeObject *tensor_type, *parameter_type;
    PyObject *lacks_data, *stream_of;
    PyObject *known_types, *learn_type, *known_objects, *learn_object; /* of values.py */
    long long grid_limits[3];
    unsigned long long launches[2]; /* of tuned kernels and of plain ones */
} Runtime;

extern Runtime runtime;

/* One run-time argument, after tuples and descriptors are flattened. */
typedef struct {
    enum { LEAF_INTEGER, LEAF_HUGE, LEAF_ADDRESS, LEAF_REAL, LEAF_OTHER } kind;
    int32_t device; /* of an address: its GPU's index, or -1 */
    PyObject *tensor; /* if an argument is it, or is a watched descriptor of it */
    union {
        int64_t integer; /* a huge one, from 2^63, has wrapped round */
        double real;
    };
} Leaf;

typedef struct {
    int keyed;    /* whether anyone will look at the key */
    int indirect; /* how many addresses have no `tensor` */
    int watched_count;
    Py_ssize_t key_size, leaf_count;
    char key[MAX_KEY_BYTES];
    Leaf leaves[MAX_LEAVES];
    struct {
        PyObject *descriptor;
        uint64_t version; /* of its attributes */
    } watched[MAX_MAPS];
} Arguments;

static inline void start_reading(Arguments *arguments, int keyed) {
    arguments->keyed = keyed;
    arguments->indirect = arguments->watched_count = 0;
    arguments->key_size = arguments->leaf_count = 0;
}

static inline int append_key(Arguments *arguments, const void *bytes, Py_ssize_t size) {
    if (size > MAX_KEY_BYTES - arguments->key_size) return !arguments->keyed;
    memcpy(arguments->key + arguments->key_size, bytes, (size_t)size);
    arguments->key_size += size;
    return DONE;
}

static inline int append_tagged(Arguments *arguments, char tag, const void *bytes, Py_ssize_t size) {
    Py_ssize_t used = arguments->key_size; /* read once: for all the compiler knows, writing a char changes it */
    if (size >= MAX_KEY_BYTES - used) return !arguments->keyed;
    arguments->key[used] = tag;
    memcpy(arguments->key + used + 1, bytes, (size_t)size);
    arguments->key_size = used + 1 + size;
    return DONE;
}

static inline int append_leaf(Arguments *arguments, int role, Leaf leaf) {
    if (!(role & ROLE_RUNTIME)) return DONE;
    if (arguments->leaf_count == MAX_LEAVES) return DECLINED;
    arguments->leaves[arguments->leaf_count++] = leaf;
    return DONE;
}

/* The part of a descriptor's tensor map that the compiler has chosen. Mirrored in launch_spec.py. */
typedef struct {
    int dtype, item_size, swizzle, rank;
    uint32_t block[MAX_RANK]; /* innermost axis first */
} MapSpec;

/* The driver's CUlaunchAttribute. */
typedef struct {
    uint64_t id;
    uint32_t value[16];
} Attribute;

typedef struct {
    PyObject_HEAD
    void *handle;
    unsigned threads, shared, cluster[3];
    int32_t device;
    PyObject *layout; /* bytes: how the leaves are passed */
    int map_count, attribute_count;
    unsigned long long scratch; /* bytes for each block */
    PyObject *allocate;
    Attribute attributes[4];
    MapSpec maps[MAX_MAPS];
} Function;

/* What the driver is given. Triton ends every kernel's parameters with two scratch pointers. */
typedef struct {
    _Alignas(128) uint64_t maps[MAX_MAPS][16];
    uint64_t values[MAX_LEAVES + 2];
    void *pointers[MAX_LEAVES + 2];
    int count;
} Parameters;

typedef struct {
    PyObject *const *args, *const *names, *const *values;
    Py_ssize_t count, named;
    PyObject *bound_grid; /* from kernel[grid]; NULL for run() */
    int rehearsal;        /* only find out whether the call could be launched */
} Call;

static inline Call call_of(PyObject *const *args, Py_ssize_t count, PyObject *keywords, PyObject *bound_grid) {
    if (!keywords) return (Call){args, NULL, NULL, count, 0, bound_grid, 0};
    return (Call){args, ((PyTupleObject *)keywords)->ob_item, args + count, count, PyTuple_GET_SIZE(keywords), bound_grid, 0};
}

extern PyTypeObject FunctionType, DispatcherType, BoundType, GuardsType;

/* Up to Python 3.12 a dict gets a new version with each change. Later there is none. */
static inline const uint64_t *version_of(PyObject *dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    if (PyDict_CheckExact(dict)) return &((PyDictObject *)dict)->ma_version_tag;
#pragma GCC diagnostic pop
#endif
    return NULL;
}

/* guards.c */
PyObject *make_guards(PyObject *source);
int guards_hold(PyObject *guards);
/* arguments.c */
int read_argument(Arguments *arguments, PyObject *value, int role, int depth);
int read_attribute(Arguments *arguments, PyObject *owner, PyObject *name, int role, int depth);
int read_items(Arguments *arguments, PyObject *sequence, int role, int depth);
int read_entries(Arguments *arguments, PyObject *dict, PyObject *skipped, int depth);
int read_number(Arguments *arguments, PyObject *number, int role);
int read_grid(PyObject *grid, unsigned sizes[3]);
int read_stream(PyObject *stream, int32_t device, void **handle);
/* tensors.c */
int is_readable(PyObject *tensor);
void watch_descriptor(Arguments *arguments, PyObject *descriptor, Leaf *base);
int have_moved(const Arguments *arguments);
int read_tensor(Arguments *arguments, PyObject *tensor, int role, int depth);
int read_pointer(Arguments *arguments, PyObject *pointer, int role, int depth);
/* objects.c */
int read_by_type(Arguments *arguments, PyObject *value, int role, int depth);
int read_identity(Arguments *arguments, PyObject *value);
/* parameters.c */
int can_reach(uint64_t address);
int pack(const Function *function, const Arguments *arguments, Parameters *parameters);
/* function.c */
int launch_function(Function *function, const unsigned sizes[3], void *stream, const Arguments *arguments);
/* dispatcher.c */
PyObject *dispatch(PyObject *dispatcher, const Call *call);
PyObject *owner_of(PyObject *dispatcher);
/* heuristics.c */
int run_layer(PyObject *layer, const Call *call, PyObject **result);
PyObject *run_prepared(PyObject *prepared, const Call *call);
/* methods.c */
PyObject *bind_grid(PyObject *target, PyObject *grid);
PyObject *run_kernel(PyObject *kernel, const Call *call);
PyObject *speed_up(PyObject *module, PyObject *args);
PyObject *show_call(PyObject *module, PyObject *function);

/* Like functions, dispatchers and their bound forms are their own copies. */
static inline PyObject *itself(PyObject *self, PyObject *unused) { return Py_NewRef(self); }

#define COPY_METHODS                                              \
    {"__copy__", itself, METH_NOARGS, "__copy__($self, /)\n--\n\n"}, \
    {"__deepcopy__", itself, METH_O, "__deepcopy__($self, memo, /)\n--\n\n"}
