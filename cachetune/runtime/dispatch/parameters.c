/* Turns a call's leaves into a kernel's parameters, by the letters of launch_spec.py. */
#include "dispatch.h"

#if PY_VERSION_HEX < 0x030B0000
#define PyFloat_Pack2(value, bytes, little) _PyFloat_Pack2(value, (unsigned char *)(bytes), little)
#endif

/* From cuda.h. */
enum { POINTER_ON_DEVICE = 3, MAP_TF32 = 11, PROMOTE_128_BYTES = 2 };

/* Up to this version the driver sets a bit in the maps of small tensors that lets reads stray past them. */
#define LAST_STRAYING_DRIVER 13010
#define SMALL_BYTES (128 * 1024)
#define STRAYING_BIT (1ull << 21)

/* Whether kernels in the current context can use this very address. */
int can_reach(uint64_t address) {
    uint64_t mapped = 0;
    return !address || (runtime.driver.pointer_attribute(&mapped, POINTER_ON_DEVICE, address) == 0 && mapped == address);
}

/* Pinned memory and a peer's look like any other, so the driver is asked each time. */
static inline int is_usable_address(const Leaf *leaf, int32_t device) {
    if (leaf->kind != LEAF_ADDRESS) return leaf->kind == LEAF_INTEGER || leaf->kind == LEAF_HUGE;
    return leaf->device == device || can_reach((uint64_t)leaf->integer);
}

static int convert_real(char letter, const Leaf *leaf, uint64_t *out) {
    if (leaf->kind != LEAF_REAL && leaf->kind != LEAF_INTEGER) return DECLINED;
    double real = leaf->kind == LEAF_REAL ? leaf->real : (double)leaf->integer;
    float single = (float)real;
    *out = 0;
    if (letter == 'e') return PyFloat_Pack2(real, (char *)out, 1) ? decline() : DONE;
    if (letter == 'd') memcpy(out, &real, sizeof real);
    else memcpy(out, &single, sizeof single);
    if (letter == 'E') *out >>= 16; /* Triton cuts a bfloat16 off, and does not round it */
    return DONE;
}

/* A narrow parameter is the low bytes of `out`. A value that does not fit is left to Triton's launcher. */
static inline int convert(char letter, const Leaf *leaf, uint64_t *out) {
    int64_t number = leaf->integer;
    int is_integer = leaf->kind == LEAF_INTEGER;
    *out = (uint64_t)number;
    switch (letter) {
    case '?': return is_integer && (number == 0 || number == 1);
    case 'b': return is_integer && number == (int8_t)number;
    case 'B': return is_integer && number == (uint8_t)number;
    case 'h': return is_integer && number == (int16_t)number;
    case 'H': return is_integer && number == (uint16_t)number;
    case 'i': return is_integer && number == (int32_t)number;
    case 'I': return is_integer && number == (uint32_t)number;
    case 'q': return is_integer;
    case 'Q': return leaf->kind == LEAF_HUGE || (is_integer && number >= 0);
    default: return convert_real(letter, leaf, out);
    }
}

/* `leaves` are a descriptor's. The driver counts axes from the innermost, and strides in bytes. */
static int encode_map(const MapSpec *spec, const Leaf *leaves, int32_t device, uint64_t *map) {
    static const uint32_t steps[MAX_RANK] = {1, 1, 1, 1, 1};
    int rank = spec->rank;
    uint64_t sizes[MAX_RANK], strides[MAX_RANK + 1] = {0}, span = 1;
    for (int i = 1; i < 2 * rank + 3; i++)
        if (leaves[i].kind != LEAF_INTEGER) return DECLINED;
    if (!runtime.driver.encode_map || !is_usable_address(leaves, device) || leaves[2 * rank].integer != 1) return DECLINED;
    for (int axis = 0; axis < rank; axis++) {
        sizes[axis] = (uint64_t)leaves[rank - axis].integer;
        strides[axis] = (uint64_t)leaves[2 * rank - axis].integer * (uint64_t)spec->item_size;
        span += (sizes[axis] - 1) * strides[axis];
    }
    int pads_with_nan = leaves[2 * rank + 1].integer != 0;
    int dtype = leaves[2 * rank + 2].integer ? MAP_TF32 : spec->dtype;
    if (runtime.driver.encode_map(map, dtype, (unsigned)rank, (void *)(intptr_t)leaves[0].integer, sizes, strides + 1,
                                  spec->block, steps, 0, spec->swizzle, PROMOTE_128_BYTES, pads_with_nan))
        return DECLINED;
    if (runtime.driver_version <= LAST_STRAYING_DRIVER && span < SMALL_BYTES) map[1] &= ~STRAYING_BIT;
    return DONE;
}

int pack(const Function *function, const Arguments *arguments, Parameters *parameters) {
    const Leaf *leaf = arguments->leaves, *end = leaf + arguments->leaf_count;
    int count = 0, maps = 0;
    for (const char *letter = PyBytes_AS_STRING(function->layout); *letter; letter++) {
        if (*letter == 'P' && leaf != end && count != MAX_LEAVES) { /* most are, so they come first */
            TRY(is_usable_address(leaf, function->device));
            parameters->values[count] = (uint64_t)leaf++->integer;
            parameters->pointers[count] = &parameters->values[count];
            count++;
        } else if (*letter == '<') {
            if (leaf == arguments->leaves) return DECLINED;
            leaf--;
        } else if (leaf == end) {
            return DECLINED;
        } else if (*letter == '-') {
            leaf++;
        } else if (count == MAX_LEAVES) {
            return DECLINED;
        } else if (*letter == 'M') {
            if (maps == function->map_count || end - leaf < 2 * function->maps[maps].rank + 3) return DECLINED;
            TRY(encode_map(&function->maps[maps], leaf, function->device, parameters->maps[maps]));
            parameters->pointers[count++] = parameters->maps[maps++];
        } else {
            TRY(convert(*letter, leaf++, &parameters->values[count]));
            parameters->pointers[count] = &parameters->values[count];
            count++;
        }
    }
    parameters->count = count;
    for (int i = count; i < count + 2; i++) {
        parameters->values[i] = 0;
        parameters->pointers[i] = &parameters->values[i];
    }
    return leaf == end;
}
