// Runs the planner on the host, one element after another.
#pragma once

#include "atomattn/plan/planner.h"

namespace atomattn::plan {

struct HostTeam {
  int ranks[kRanks + 1];

  template <class Function>
  void for_each(int count, Function function) {
    for (int i = 0; i < count; ++i) function(i);
  }

  template <class Function, class T>
  void scan(int count, Function value_of, T* before) {
    T sum{};
    for (int i = 0; i < count; ++i) {
      const T value = value_of(i);
      before[i] = sum;
      sum = sum + value;
    }
    before[count] = sum;
  }

  int increment(int& counter) { return counter++; }
};

inline void plan_on_host(const PlanParams& params, const Batch& batch) {
  const Workspace workspace(params);
  HostTeam team;
  make_plan(team, params, workspace, batch);
  if (batch.num_columns == 0) return;
  for (int i = 0; i < batch.num_requests; ++i) copy_pages(params, workspace, batch, i, 0, batch.num_columns, 1);
}

}  // namespace atomattn::plan
