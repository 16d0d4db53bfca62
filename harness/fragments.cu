// The portable family's fragment maps, run on the host.
#include "common/stage_layout.cuh"

using gbi::StageLayout;

extern "C" {

int harness_mma_padding(int element_bytes, bool k_major) { return gbi::get_mma_padding(element_bytes, k_major); }

int harness_stage_offset(const StageLayout* layout, int row, int k) { return layout->get_offset(row, k); }

int harness_stage_join(const StageLayout* layout, int first, int second) { return layout->add_offsets(first, second); }

int harness_ldmatrix_line(const StageLayout* layout, bool is_mma_a, int lane) {
  return is_mma_a ? layout->get_ldmatrix_a_offset(lane) : layout->get_ldmatrix_b_offset(lane);
}

int harness_fragment_element(const StageLayout* layout, bool is_mma_a, int lane, int register_index) {
  return is_mma_a ? layout->get_a_element_offset(lane, register_index)
                  : layout->get_b_element_offset(lane, register_index);
}

int harness_fragment_pair(const StageLayout* layout, int row, int lane) { return layout->get_pair_offset(row, lane); }
}
