/* Compiled against a released header, and run on the current library. It passes each struct that has a size, with a
 * guard band behind it, since the library's structs can be longer. */
#include <gemm_bi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GUARD_BYTES = 256, POISON = 0xA5 };

#define REQUIRE(condition)                                                            \
  if (!(condition)) {                                                                 \
    fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, gemm_bi_last_error()); \
    exit(1);                                                                          \
  }

static void* allocate_guarded(size_t size) {
  void* memory = malloc(size + GUARD_BYTES);
  REQUIRE(memory);
  return memset(memory, POISON, size + GUARD_BYTES);
}

static void check_and_free(void* memory, size_t size) {
  REQUIRE(*(size_t*)memory == size);
  for (size_t index = size; index < size + GUARD_BYTES; ++index) REQUIRE(((unsigned char*)memory)[index] == POISON);
  free(memory);
}

int main(void) {
  gemm_bi_descriptor* descriptor = allocate_guarded(sizeof *descriptor);
  gemm_bi_operands* operands = allocate_guarded(sizeof *operands);
  gemm_bi_preference* preference = allocate_guarded(sizeof *preference);
  gemm_bi_linear* linear = allocate_guarded(sizeof *linear);
  gemm_bi_plan_info* info = allocate_guarded(sizeof *info);
  REQUIRE(gemm_bi_descriptor_init(descriptor, sizeof *descriptor, 1, 2, 3, GEMM_BI_F32) == GEMM_BI_OK);
  REQUIRE(gemm_bi_operands_init(operands, sizeof *operands) == GEMM_BI_OK && operands->alpha == 1);
  REQUIRE(gemm_bi_preference_init(preference, sizeof *preference) == GEMM_BI_OK && preference->dependent_launch);
  REQUIRE(gemm_bi_linear_init(linear, sizeof *linear, 0) == GEMM_BI_OK && linear->token_segment == 4096);

  const float a[] = {1, 2, 3}, b[] = {1, 1, 1, 4, 5, 6};
  float d[2];
  operands->a = gemm_bi_dense(a, GEMM_BI_F32, GEMM_BI_ROW_MAJOR, 1, 3);
  operands->b = gemm_bi_dense(b, GEMM_BI_F32, GEMM_BI_COL_MAJOR, 3, 2);
  operands->d = gemm_bi_dense(d, GEMM_BI_F32, GEMM_BI_ROW_MAJOR, 1, 2);
  REQUIRE(gemm_bi_reference(90, descriptor, operands) == GEMM_BI_OK && d[0] == 6 && d[1] == 32);

  gemm_bi_plan* plan;
  REQUIRE(gemm_bi_plan_create_offline(90, descriptor, preference, operands, &plan) == GEMM_BI_OK);
  REQUIRE(gemm_bi_plan_query(plan, info, sizeof *info) == GEMM_BI_OK);
  REQUIRE(info->math == GEMM_BI_MATH_STRICT && info->fingerprint == 0x1000222010000100);
  REQUIRE(gemm_bi_can_run(plan, operands, NULL, 0) == GEMM_BI_OK);
  REQUIRE(gemm_bi_plan_create_offline(75, descriptor, NULL, NULL, &plan) == GEMM_BI_INVALID_ARGUMENT);
  gemm_bi_plan_destroy(plan);

  check_and_free(descriptor, sizeof *descriptor);
  check_and_free(operands, sizeof *operands);
  check_and_free(preference, sizeof *preference);
  check_and_free(linear, sizeof *linear);
  check_and_free(info, sizeof *info);
  return 0;
}
