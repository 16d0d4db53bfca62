/* Computes on the CPU the bits that an H100 gives for a row, and then tests the GPU if there is one.
 *   cc -std=c99 audit.c $(pkg-config --cflags --libs gemm_bi) */
#include <gemm_bi.h>
#include <stdio.h>
#include <stdlib.h>

#include "inputs.h"

static void check(gemm_bi_status status) {
  if (status == GEMM_BI_OK) return;
  fprintf(stderr, "%s: %s\n", gemm_bi_status_string(status), gemm_bi_last_error());
  exit(1);
}

int main(void) {
  static uint16_t x[INPUTS], w[OUTPUTS * INPUTS], y[OUTPUTS];
  fill(x, INPUTS, 0);
  fill(w, OUTPUTS * INPUTS, WEIGHTS_SEED);

  gemm_bi_descriptor descriptor;
  gemm_bi_operands operands;
  check(gemm_bi_descriptor_init(&descriptor, sizeof descriptor, 1, OUTPUTS, INPUTS, GEMM_BI_BF16));
  check(gemm_bi_operands_init(&operands, sizeof operands));
  operands.a = gemm_bi_dense(x, GEMM_BI_BF16, GEMM_BI_ROW_MAJOR, 1, INPUTS);
  operands.b = gemm_bi_dense(w, GEMM_BI_BF16, GEMM_BI_COL_MAJOR, INPUTS, OUTPUTS);
  operands.d = gemm_bi_dense(y, GEMM_BI_BF16, GEMM_BI_ROW_MAJOR, 1, OUTPUTS);
  check(gemm_bi_reference(90, &descriptor, &operands));
  printf("gemm-bi %s: on sm_90 the row's digest is %016llx\n", gemm_bi_version(), digest(y));

  const gemm_bi_status status = gemm_bi_self_test(0, NULL);
  if (status == GEMM_BI_NO_GPU) {
    printf("The self-test was skipped: %s\n", gemm_bi_last_error());
  } else {
    check(status);
    puts("The GPU passed the self-test.");
  }
  return 0;
}
