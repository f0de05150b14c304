// The element types of files, and how those that gk lacks widen without loss.
#include "common/quantized.h"
#include "io/stored.h"

#define WIDENER(name, Stored, Wide)                                                              \
  static bool name(void *target, const void *source, int64_t count) {                            \
    for (int64_t i = 0; i < count; i++) ((Wide *)target)[i] = (Wide)((const Stored *)source)[i]; \
    return true;                                                                                 \
  }

WIDENER(decode_i8, int8_t, int32_t)
WIDENER(decode_i16, int16_t, int32_t)
WIDENER(decode_u16, uint16_t, int32_t)
WIDENER(decode_u32, uint32_t, int64_t)
WIDENER(decode_bool, uint8_t, bool)  // kernels rely on 0 and 1

static bool decode_u64(void *target, const void *source, int64_t count) {
  uint64_t bits = 0;
  for (int64_t i = 0; i < count; i++) bits |= ((const uint64_t *)source)[i];
  memcpy(target, source, (size_t)count * sizeof bits);
  return bits <= INT64_MAX;
}

// The value of an 8-bit float whose code stands for a finite number.
static float finite_fp8(int code, int mantissa_bits, int bias) {
  int one = 1 << mantissa_bits, mantissa = code % one, exponent = (code & 0x7F) / one;
  float magnitude = exponent == 0
                        ? ldexpf((float)mantissa, 1 - bias - mantissa_bits)
                        : ldexpf((float)(one + mantissa), exponent - bias - mantissa_bits);
  return code & 0x80 ? -magnitude : magnitude;
}

static float e4m3(int code) {
  return e4m3_to_float((uint32_t)code);
}

static float e5m2(int code) {
  return f16_to_float((uint16_t)(code << 8));
}

static float e4m3fnuz(int code) {
  return code == 0x80 ? NAN : finite_fp8(code, 3, 8);
}

static float e5m2fnuz(int code) {
  return code == 0x80 ? NAN : finite_fp8(code, 2, 16);
}

static float e8m0(int code) {
  return e8m0_to_float((uint32_t)code);
}

static bool decode_fp8(uint16_t *target, const uint8_t *source, int64_t count,
                       float (*value)(int code)) {
  uint16_t table[256];
  for (int code = 0; code < 256; code++) table[code] = float_to_bf16(value(code));
  for (int64_t i = 0; i < count; i++) target[i] = table[source[i]];
  return true;
}

#define FP8_DECODER(format)                                                      \
  static bool decode_##format(void *target, const void *source, int64_t count) { \
    return decode_fp8(target, source, count, format);                            \
  }

FP8_DECODER(e4m3)
FP8_DECODER(e5m2)
FP8_DECODER(e4m3fnuz)
FP8_DECODER(e5m2fnuz)
FP8_DECODER(e8m0)

static const stored_type OWN_TYPES[] = {
    [GK_F32] = {"F32", "f4", 4, GK_F32},    [GK_F16] = {"F16", "f2", 2, GK_F16},
    [GK_BF16] = {"BF16", NULL, 2, GK_BF16}, [GK_F64] = {"F64", "f8", 8, GK_F64},
    [GK_I32] = {"I32", "i4", 4, GK_I32},    [GK_I64] = {"I64", "i8", 8, GK_I64},
    [GK_U8] = {"U8", "u1", 1, GK_U8},       [GK_BOOL] = {"BOOL", "b1", 1, GK_BOOL, decode_bool},
};
static_assert(sizeof OWN_TYPES / sizeof *OWN_TYPES == DTYPE_COUNT,
              "a dtype lacks its names in files");

static const stored_type WIDENED_TYPES[] = {
    {"I8", "i1", 1, GK_I32, decode_i8},
    {"I16", "i2", 2, GK_I32, decode_i16},
    {"U16", "u2", 2, GK_I32, decode_u16},
    {"U32", "u4", 4, GK_I64, decode_u32},
    {"U64", "u8", 8, GK_I64, decode_u64},
    {"F8_E4M3", NULL, 1, GK_BF16, decode_e4m3},
    {"F8_E5M2", NULL, 1, GK_BF16, decode_e5m2},
    {"F8_E4M3FNUZ", NULL, 1, GK_BF16, decode_e4m3fnuz},
    {"F8_E5M2FNUZ", NULL, 1, GK_BF16, decode_e5m2fnuz},
    {"F8_E8M0", NULL, 1, GK_BF16, decode_e8m0},
};

// NULL past the last.
static const stored_type *nth_type(size_t n) {
  if (n < DTYPE_COUNT) return &OWN_TYPES[n];
  n -= DTYPE_COUNT;
  return n < sizeof WIDENED_TYPES / sizeof *WIDENED_TYPES ? &WIDENED_TYPES[n] : NULL;
}

const stored_type *safetensors_type(const char *name) {
  const stored_type *type;
  for (size_t n = 0; (type = nth_type(n)); n++) {
    if (strcmp(type->safetensors, name) == 0) return type;
  }
  return NULL;
}

const stored_type *npy_type(const char *name) {
  const stored_type *type;
  for (size_t n = 0; (type = nth_type(n)); n++) {
    if (type->npy && strcmp(type->npy, name) == 0) return type;
  }
  return NULL;
}

const stored_type *stored_type_of(gk_dtype dtype) {
  return &OWN_TYPES[dtype];
}
