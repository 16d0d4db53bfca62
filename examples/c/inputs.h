/* The layer that both examples compute, and a digest of a row. */
#include <stddef.h>
#include <stdint.h>

enum { INPUTS = 1024, OUTPUTS = 512, WEIGHTS_SEED = 1 << 24 };

/* The bits of bf16 values, of both signs. */
static inline void fill(uint16_t* values, size_t count, uint32_t seed) {
  for (size_t i = 0; i < count; ++i) {
    const uint32_t hash = (uint32_t)(seed + i) * 2654435761u;
    values[i] = (uint16_t)((0x3C00 + (hash >> 23)) | (hash >> 7 & 0x8000));
  }
}

/* FNV-1a. */
static inline unsigned long long digest(const uint16_t* row) {
  unsigned long long hash = 0xCBF29CE484222325;
  for (size_t i = 0; i < OUTPUTS * sizeof(*row); ++i) hash = (hash ^ ((const uint8_t*)row)[i]) * 0x100000001B3;
  return hash;
}
