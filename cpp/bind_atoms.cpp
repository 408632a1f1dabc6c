// Read-only views of atoms, for the torch backend and for describing a plan.
#include <pybind11/stl.h>

#include "atomattn/plan/costs.h"
#include "atomattn/plan/dense.h"
#include "bind.h"

namespace py = pybind11;

namespace atomattn {

void bind_atoms(py::module_& module) {
  auto request = py::class_<Request>(module, "Request");
#define FIELD(name) ATOMATTN_FIELD(request, name)
  FIELD(first_page), FIELD(batch), FIELD(first_token), FIELD(first_position), FIELD(first_key), FIELD(num_keys);
  FIELD(num_tokens);
#undef FIELD

  auto atom = py::class_<Atom>(module, "Atom").def_property_readonly("is_narrow", &Atom::is_narrow);
  atom.def_property_readonly("is_shared", &Atom::is_shared).def_property_readonly("has_sharers", &Atom::has_sharers);
#define FIELD(name) ATOMATTN_FIELD(atom, name)
  FIELD(request), FIELD(first_row), FIELD(num_rows), FIELD(kv_head), FIELD(key_begin), FIELD(key_end);
  FIELD(part), FIELD(num_parts), FIELD(first_partial), FIELD(first_sharer);
#undef FIELD

  auto schedule = py::class_<Schedule>(module, "Schedule");
  schedule.def(py::init([](uintptr_t address) { return *reinterpret_cast<const Schedule*>(address); }));
  ATOMATTN_FIELD(schedule, num_ctas);

  // The chains of atoms that CTAs start with or draw. Both addresses are the host's.
  module.def("read_chains", [](uintptr_t schedule_address, uintptr_t atoms_address) {
    const auto* atoms = reinterpret_cast<const Atom*>(atoms_address);
    std::vector<std::vector<Atom>> chains(reinterpret_cast<const Schedule*>(schedule_address)->narrow.end);
    for (size_t head = 0; head < chains.size(); ++head) {
      for (int index = int(head); index != kNoAtom; index = atoms[index].next) chains[head].push_back(atoms[index]);
    }
    return chains;
  });

  module.def("dense_atom", &plan::dense_atom).def("atom_us", &plan::atom_us);

  // The index in q and the position of the token of each of an atom's rows.
  module.def("read_tokens", [](const Walk& params, const Atom& atom) {
    std::pair<std::vector<int>, std::vector<int>> tokens;
    for (int row = atom.first_row; row < atom.first_row + atom.num_rows; ++row) {
      const int token = row / params.h_h_k_ratio;
      const Sharer* sharer = atom.is_shared() ? params.sharers + atom.first_sharer + token : nullptr;
      tokens.first.push_back(sharer ? sharer->token : atom.request.first_token + token);
      tokens.second.push_back(sharer ? sharer->position : atom.request.first_position + token);
    }
    return tokens;
  });

  // For each of an atom's rows, which of its request's new keys it sees as a node of a tree.
  module.def("read_tree", [](const Walk& params, const Atom& atom) {
    std::vector<std::vector<bool>> rows(atom.num_rows, std::vector<bool>(atom.request.num_tokens));
    for (int row = 0; row < atom.num_rows; ++row) {
      const int token = atom.request.first_token + (atom.first_row + row) / params.h_h_k_ratio;
      const uint32_t* words = TreeBits{params.tree_bits, params.tree_words}.row(token);
      for (int node = 0; node < lesser(atom.request.num_tokens, 32 * params.tree_words); ++node)
        rows[row][node] = TreeBits::holds(words[node / 32], node);
    }
    return rows;
  });

  // The ids of the pages that hold an atom's keys.
  module.def("read_pages", [](const ForwardParams& params, const Atom& atom) {
    const auto* pages =
        reinterpret_cast<const int32_t*>(reinterpret_cast<uintptr_t>(params.block_table) + 4 * atom.request.first_page);
    if (atom.key_begin == atom.key_end) return std::vector<int>();
    return std::vector<int>(pages + atom.key_begin / params.page_size,
                            pages + divide_up(atom.key_end, params.page_size));
  });

  // The first and one past the last of an atom's keys, for each of its rows.
  module.def("visible_keys", [](const Walk& params, const Atom& atom) {
    std::pair<std::vector<int>, std::vector<int>> ends;
    for (int row = atom.first_row; row < atom.first_row + atom.num_rows; ++row) {
      const Interval keys = visible_keys(params, atom, row / params.h_h_k_ratio);
      ends.first.push_back(keys.begin);
      ends.second.push_back(keys.end);
    }
    return ends;
  });
}

}  // namespace atomattn
