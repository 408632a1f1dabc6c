#include "bind.h"
#include "launchers.h"

namespace atomattn {

// The addresses go into a copy, because one struct serves every call with its layout.
static LocateParams placed(LocateParams params, uintptr_t lens, uintptr_t offsets, uintptr_t table, uintptr_t results) {
  set_pointers({lens, offsets, table, results}, params.cached_lens.ptr, params.cu_seqlens.ptr, params.block_table.ptr,
               params.results);
  return params;
}

void bind_locate(pybind11::module_& module) {
  auto binding = bind_struct<LocateParams>(module, "LocateParams");
  ATOMATTN_FIELD(binding, cached_lens);
  ATOMATTN_FIELD(binding, cu_seqlens);
  ATOMATTN_FIELD(binding, block_table);
  ATOMATTN_FIELD(binding, block_table_row_stride);
  ATOMATTN_FIELD(binding, num_requests);
  ATOMATTN_FIELD(binding, num_tokens);
  ATOMATTN_FIELD(binding, tokens_per_request);
  ATOMATTN_FIELD(binding, num_columns);
  ATOMATTN_FIELD(binding, page_size);

  module.def("locate_on_host",
             [](const LocateParams& model, uintptr_t lens, uintptr_t offsets, uintptr_t table, uintptr_t results) {
               const LocateParams params = placed(model, lens, offsets, table, results);
               for (int item = 0; item < params.num_items(); ++item) locate(params, item);
             });
#ifdef ATOMATTN_ARCHS
  module.def("locate_on_device", [](const LocateParams& model, uintptr_t lens, uintptr_t offsets, uintptr_t table,
                                    uintptr_t results, int device, uintptr_t stream) {
    launch_locate(placed(model, lens, offsets, table, results), device, stream);
  });
  module.def("capture_id", &capture_id);
#endif
}

}  // namespace atomattn
