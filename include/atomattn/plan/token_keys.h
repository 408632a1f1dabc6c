// Spans and tree masks give each token keys of its own. They are prepared here once, for all layers to read.
#pragma once

#include "atomattn/plan/workspace.h"

namespace atomattn::plan {

template <class Team>
class TokenKeys {
 public:
  ATOMATTN_HD TokenKeys(Team& team, const Context& c) : team_(team), c_(c), band_(Band::of(c.params)) {}

  ATOMATTN_HD void prepare() const {
    const auto count = [&](int index) { return int64_t(by_queries(c_.requests[index]).num_tokens); };
    team_.scan(c_.batch.num_requests, count, c_.queries_before);
    if (c_.params.has_spans) {
      for_each_query([&](PlannedRequest& request, int token) { add_span(request, token); });
    } else {
      for_each_query([&](PlannedRequest& request, int token) { pack_ancestors(request, token); });
      for_each_query([&](PlannedRequest& request, int token) { apply_band_to_node(request, token); });
    }
  }

 private:
  // Undoes a mirrored plan's swap.
  ATOMATTN_HD Request by_queries(const Request& r) const {
    if (!band_.is_mirrored) return r;
    return {r.first_page, r.batch, r.first_key, -r.first_position, r.first_token, r.num_tokens, r.num_keys};
  }

  // As for wide atoms, only offsets that overlap many times can exceed the limit.
  template <class Visit>
  ATOMATTN_HD void for_each_query(Visit visit) const {
    const int num_requests = c_.batch.num_requests,
              most = band_.is_mirrored ? c_.params.page_size : c_.params.max_tokens;
    team_.for_each(int(lesser<int64_t>(c_.queries_before[num_requests], 2 * most)), [&](int query) {
      const int index = last_where(num_requests, [&](int i) { return c_.queries_before[i] <= query; });
      visit(c_.requests[index], query - int(c_.queries_before[index]));
    });
  }

  // Makes the request's atoms hold some keys that one of its queries sees.
  ATOMATTN_HD void reach_for(Reach& reach, int position, Interval keys) const {
    if (keys.size() == 0) return;
    const int begin = keys.begin - position, end = keys.end - position;
    team_.lower(reach.begin, band_.is_mirrored ? 1 - end : begin);
    team_.raise(reach.end, band_.is_mirrored ? 1 - begin : end);
    team_.lower(reach.first_key, band_.is_mirrored ? 0 : keys.begin);
  }

  ATOMATTN_HD void add_span(PlannedRequest& planned, int token) const {
    const Request request = by_queries(planned);
    const TokenTable& spans = c_.batch.spans;
    const int row = request.first_token + token;
    Interval span{};
    if (row < spans.rows) span = Interval{0, request.num_keys}.clip(spans.integer(row, 0), spans.integer(row, 1));
    reach_for(planned.reach, request.first_position + token, span);
    c_.workspace.token_keys[row] = band_.is_mirrored ? span : band_.visible(request, token, token).hull(span);
  }

  ATOMATTN_HD bool is_tree(const Request& request) const {
    const TokenTable& mask = c_.batch.tree_mask;
    return request.num_tokens <= mask.columns && request.first_token + request.num_tokens <= mask.rows;
  }

  ATOMATTN_HD uint32_t& bits_of(int row, int word) const {
    return c_.workspace.tree_bits[int64_t(row) * c_.params.tree_words + word];
  }

  ATOMATTN_HD void pack_ancestors(const Request& request, int token) const {
    const int row = request.first_token + token, columns = is_tree(request) ? request.num_tokens : 0;
    int depth = -1;
    for (int word = 0; word < c_.params.tree_words; ++word) {
      uint32_t bits = 0;
      for (int column = 32 * word; column < lesser(32 * word + 32, columns); ++column) {
        const bool sees = c_.batch.tree_mask.flag(row, column);
        bits |= uint32_t(sees) << column % 32, depth += sees;
      }
      bits_of(row, word) = bits;
    }
    c_.workspace.depths[row] = columns > 0 ? depth : token;
  }

  // A node sees the old keys through an interval, and the new ones through its bits. The band acts on their depths.
  ATOMATTN_HD void apply_band_to_node(PlannedRequest& request, int token) const {
    const int row = request.first_token + token, depth = c_.workspace.depths[row];
    const Interval seen = band_.visible(request, depth, depth);
    c_.workspace.token_keys[row] = is_tree(request) ? seen.clip(0, request.first_position) : seen;
    if (!is_tree(request)) return;
    const int first_key = lesser(seen.begin, greater(request.first_position, 0));
    reach_for(request.reach, request.first_position + token, {first_key, request.num_keys});
    for (int word = 0; 32 * word < request.num_tokens; ++word) {
      uint32_t kept = 0;
      for (int column = 32 * word; column < lesser(32 * word + 32, request.num_tokens); ++column) {
        const int position = request.first_position + c_.workspace.depths[request.first_token + column];
        kept |= uint32_t(seen.holds(position)) << column % 32;
      }
      bits_of(row, word) &= kept;
    }
  }

  Team& team_;
  const Context& c_;
  const Band band_;
};

}  // namespace atomattn::plan
