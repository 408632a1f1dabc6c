// Runs the planner on the host, one element after another.
#pragma once

#include "atomattn/plan/planner.h"

namespace atomattn::plan {

struct HostTeam {
  static constexpr int kThreads = 1;

  template <class Function>
  void for_each(int count, Function function) {
    for (int i = 0; i < count; ++i) function(i);
  }

  template <class Function>
  void start(int count, Function function) {
    for_each(count, function);
  }

  void wait() {}

  template <class Function>
  bool any(int count, Function function) {
    bool found = false;
    for (int i = 0; i < count; ++i) found |= function(i);
    return found;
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

  int add(int& target, int value) { return (target += value) - value; }
  void lower(int& target, int value) { target = lesser(target, value); }
  void raise(int& target, int value) { target = greater(target, value); }
  int claim(int& target, int value) { return target == kNone ? target = value : target; }
  void store(Atom& place, const Atom& atom) { place = atom; }
  int peek(const int& target) { return target; }
};

inline void plan_on_host(const PlanParams& params, const Batch& batch) {
  const Workspace workspace(params);
  HostTeam team;
  make_plan(team, Context(params, workspace, batch, workspace.records));
  if (batch.num_columns == 0) return;
  for (int i = 0; i < batch.num_requests; ++i) copy_pages(params, workspace, batch, i, 0, batch.num_columns, 1);
}

}  // namespace atomattn::plan
