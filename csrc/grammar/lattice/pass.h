// Forward-backward over lattices: log Z, its gradient, and edge scores, each the log
// posterior of an edge plus that of its target.
//
// A message is a weight for each component of an edge, and passes through a meeting's matrix.
#pragma once

#include "grammar/lattice/meeting.h"
#include "grammar/pass.h"

namespace treeproj::grammar {

// The workspace that a sentence does not need keeps matrices for the backward pass, from the
// first position on. That pass computes the others again.
template <class Chain>
struct LatticePass : LatticeKernel, PassOutputs {
  static constexpr const char* kName = Chain::kName;
  static constexpr int kRows = Chain::kRows;

  Chain chain;
  Int most_candidates;  // at a position
  TP_FIELDS_AFTER(LatticeKernel, chain, most_candidates, static_cast<PassOutputs&>(*this))

  Index items() const { return workspace.shape[0]; }

  void check() const {
    LatticeKernel::check();
    chain.check();
    check_outputs(sentences(), chain.table.shape[0]);
  }

  void check_indices() const {
    const Index edges = check_lattice(), emissions = chain.emissions();
    require(!edge_scores || edge_scores.has_shape(edges), "edge_scores must be [edges]");
    for (Index i = 0; i < candidates.size(); ++i) {
      require(
          within(candidates[i].tag, 1, chain.tags) && within(candidates[i].emission, 1, emissions),
          "a candidate is out of range");
    }
    for (Index i = 0; i < first_edges.shape[0]; ++i) {
      require(count(i) <= most_candidates, "a position has more than most_candidates");
    }
    for (Index i = 0; i < sentences(); ++i) {
      require(needed_floats(bounds(i), bounds(i + 1)) <= workspace.shape[1],
              "workspace is too small");
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index shard) const {
    if constexpr (!Team::kGpu && requires(Chain own) { own.fold_usual_sizes(); }) {
      if (LatticePass own = *this; own.chain.fold_usual_sizes()) return own.run_shard(team, shard);
    }
    run_shard(team, shard);
  }

 private:
  template <class Team>
  TP_BODY void run_shard(Team& team, Index shard) const {
    const FlushDenormals flush;
    for (Index sentence = shard; sentence < sentences(); sentence += workspace.shape[0]) {
      Pass pass = laid_out(bounds(sentence), bounds(sentence + 1), workspace.row(shard));
      const double total = forward(team, pass);
      if (team.leader()) log_inside(sentence) = total;
      if (goes_back() && total > -kInfinity && total < kInfinity) {
        backward(team, pass, weights ? weights(sentence) : 1.0f, gradient_of(shard));
      }
      team.sync();
    }
  }

  // Forward messages sum to 1 / gain at each position. Backward ones are d log Z / d forward.
  struct Pass {
    Index start, end, last_kept;
    float *meeting, *forward, *backward, *gains, *kept, *limit;
  };

  TP_INLINE bool goes_back() const { return weights || edge_scores; }

  TP_INLINE Index column_floats() const {
    const Index widest = round_up(Index(most_candidates) * chain.components, kMaxPack);
    return chain.column_size() * (widest + kMaxPack);
  }

  TP_INLINE Index message_floats(Index start, Index end) const {
    return (first_edges(end) - first_edges(start)) * chain.components + kMaxPack;
  }

  TP_INLINE Index needed_floats(Index start, Index end) const {
    return round_up(3 * column_floats() + 2 * message_floats(start, end) + end - start, kMaxPack);
  }

  TP_INLINE Pass laid_out(Index start, Index end, float* memory) const {
    float* messages = memory + 3 * column_floats();
    const Index floats = message_floats(start, end);
    return {.start = start,
            .end = end,
            .last_kept = start,
            .meeting = memory,
            .forward = messages,
            .backward = messages + floats,
            .gains = messages + 2 * floats,
            .kept = memory + needed_floats(start, end),
            .limit = memory + workspace.shape[1]};
  }

  // Of a position's first candidate.
  template <class Team>
  TP_INLINE Meeting meeting_at(const Pass& pass, Index position) const {
    const Index width = count(position + 1) * chain.components;
    return {.here = *at(position),
            .sources = at(position - 1),
            .targets = at(position + 1),
            .source_count = count(position - 1),
            .target_count = count(position + 1),
            .width = width,
            .stride = round_up(width, Team::kPack) + Team::kPack,
            .columns = pass.meeting,
            .column_gradient = pass.meeting + column_floats(),
            .row_gradient = pass.meeting + 2 * column_floats()};
  }

  // Of kRows rows of a matrix. They are kept pack by pack.
  template <class Team>
  static TP_INLINE Index group_floats(const Meeting& meeting) {
    return kRows * (meeting.stride - Team::kPack);
  }

  template <class Team>
  TP_INLINE Index matrix_floats(const Meeting& meeting) const {
    return meeting.source_count * groups() * group_floats<Team>(meeting);
  }

  TP_INLINE Int groups() const { return (chain.components + kRows - 1) / kRows; }

  TP_INLINE Index leaving(const Pass& pass, Index position) const {
    return (first_edges(position) - first_edges(pass.start)) * chain.components;
  }

  // Rows k and on of an entering edge; past the last, that row again with a message of 0.
  struct Group {
    const float* entering;
    Int rows[kRows];
    float messages[kRows];
  };

  TP_INLINE Group group_of(const Meeting& meeting, Index source, Int k, const float* messages,
                           float gain) const {
    Group group;
    group.entering = chain.table.data + (Chain::kEnters ? chain.entering(meeting, source) : 0);
    for (int i = 0; i < kRows; ++i) {
      group.rows[i] = smaller(k + i, chain.components - 1);
      group.messages[i] = messages[group.rows[i]] * (k + i < chain.components ? gain : 0.0f);
    }
    return group;
  }

  template <class Team>
  TP_BODY double forward(Team& team, Pass& pass) const {
    double log_total = 0.0, product = 1.0;
    for (Index position = pass.start; position < pass.end; ++position) {
      const float total = team.sum(position == pass.start ? start_messages(team, pass)
                                                          : step_forward(team, pass, position));
      if (team.leader()) pass.gains[position - pass.start] = 1.0f / total;
      team.sync();
      if (total == 0.0f) return -kInfinity;
      product *= total;
      if (product < 1e-200 || product > 1e200) log_total += ::log(product), product = 1.0;
    }
    return log_total + ::log(product);
  }

  // This and the next return the sum of the messages that the lane wrote.
  template <class Team>
  TP_BODY float start_messages(Team& team, const Pass& pass) const {
    float mass = 0.0f;
    for (Index i = 0; i < count(pass.start + 1); ++i) {
      const float* own = chain.table.row(at(pass.start + 1)[i].tag * chain.components);
      team.each(chain.components,
                [&](Index k) { mass += pass.forward[i * chain.components + k] = own[k]; });
    }
    return mass;
  }

  template <class Team>
  TP_BODY float step_forward(Team& team, Pass& pass, Index position) const {
    using Pack = typename Team::Pack;
    Meeting meeting = meeting_at<Team>(pass, position);
    const Index own = count(position);
    const float gain = pass.gains[position - 1 - pass.start];
    const bool keep = goes_back() && pass.last_kept == position - 1 &&
                      own * matrix_floats<Team>(meeting) <= pass.limit - pass.kept;
    if (keep) pass.last_kept = position;
    Pack mass{};
    for (Index middle = 0; middle < own; ++middle) {
      meeting.here = at(position)[middle];
      chain.gather(team, meeting);  // a lane reads only the columns that it gathered
      float* out = pass.forward + leaving(pass, position) + middle * meeting.width;
      team.each_pack(meeting.width, [&](auto at) { at.put(out, Pack{}); });
      for (Index source = 0; source < meeting.source_count; ++source) {
        const float* in =
            pass.forward + leaving(pass, position - 1) + (source * own + middle) * chain.components;
        for (Int k = 0; k < chain.components; k += kRows) {
          const Group group = group_of(meeting, source, k, in, gain);
          team.each_pack(meeting.width, [&](auto at) {
            Pack rows[kRows], sum{};
            chain.rows(group.entering, group.rows, meeting.at<Pack>(at.index), rows);
            for (int i = 0; i < kRows; ++i) {
              if (keep) store(pass.kept + at.index * kRows + i * Team::kPack, rows[i]);
              sum += rows[i] * group.messages[i];
            }
            at.put(out, at(out) + sum), mass += sum;
          });
          if (keep) pass.kept += group_floats<Team>(meeting);
        }
      }
    }
    return Team::total_of(mass);
  }

  template <class Team>
  TP_BODY void backward(Team& team, Pass& pass, float weight, float* gradient) const {
    // A pack reads past its messages, where the entries are 0, and must meet numbers there.
    team.each(count(pass.end - 1) * chain.components + kMaxPack, [&](Index i) {
      pass.backward[leaving(pass, pass.end - 1) + i] =
          weight * pass.gains[pass.end - 1 - pass.start];
    });
    team.sync();
    for (Index position = pass.end - 1; position > pass.start; --position) {
      if (edge_scores) score_edges(team, pass, position);
      if (gradient) {
        step_back<true>(team, pass, position, gradient);
      } else {
        step_back<false>(team, pass, position, nullptr);
      }
    }
    if (edge_scores) score_edges(team, pass, pass.start);
    for (Index i = 0; gradient && i < count(pass.start + 1); ++i) {
      float* own = gradient + at(pass.start + 1)[i].tag * chain.components;
      team.each(chain.components,
                [&](Index k) { own[k] += pass.backward[i * chain.components + k]; });
    }
  }

  template <bool Learning, class Team>
  TP_BODY void step_back(Team& team, Pass& pass, Index position, float* gradient) const {
    Meeting meeting = meeting_at<Team>(pass, position);
    const bool is_kept = position <= pass.last_kept;
    for (Index middle = count(position) - 1; middle >= 0; --middle) {
      meeting.here = at(position)[middle];
      if (is_kept) pass.kept -= matrix_floats<Team>(meeting);
      if (Learning || !is_kept) chain.gather(team, meeting);
      if constexpr (Learning) {
        const auto clear = [&](float* floats, Index count) {
          team.each_pack(count, [&](auto at) { at.put(floats, typename Team::Pack{}); });
        };
        clear(meeting.column_gradient, chain.column_size() * meeting.stride);
        clear(meeting.row_gradient, meeting.source_count * chain.components * chain.size);
      }
      team.sync();
      pass_back<Learning>(team, pass, meeting, position, middle);
      team.sync();
      if constexpr (Learning) chain.scatter(team, meeting, gradient), team.sync();
    }
  }

  template <bool Learning, class Team>
  TP_BODY void pass_back(Team& team, const Pass& pass, const Meeting& meeting, Index position,
                         Index middle) const {
    using Pack = typename Team::Pack;
    const float* out = pass.backward + leaving(pass, position) + middle * meeting.width;
    const float gain = pass.gains[position - 1 - pass.start];
    const Int jobs = meeting.source_count * groups();
    // One job's rows, at columns [first, end). Its messages are whole only if that is all of them.
    const auto sweep = [&](Int job, Index first, Index end, bool to_rows, bool to_columns) {
      const Int source = groups() > 1 ? job / groups() : job, k = (job - source * groups()) * kRows;
      const Index in =
          leaving(pass, position - 1) + (source * count(position) + middle) * chain.components;
      const Group group = group_of(meeting, source, k, pass.forward + in, gain);
      const float* kept = pass.kept + job * group_floats<Team>(meeting);
      Pack sums[kRows];
      for (Pack& sum : sums) sum = Pack{};
      for (Index c = first; c < end; c += Team::kPack) {
        const Pack outer = load<Pack>(out + c);
        Pack rows[kRows];
        if (position <= pass.last_kept) {
          for (int i = 0; i < kRows; ++i) rows[i] = load<Pack>(kept + c * kRows + i * Team::kPack);
        } else {
          chain.rows(group.entering, group.rows, meeting.at<Pack>(c), rows);
        }
        for (int i = 0; i < kRows; ++i) sums[i] += rows[i] * outer;
        for (int i = 0; Learning && i < kRows && k + i < chain.components; ++i) {
          float* row = meeting.row_gradient + (source * chain.components + k + i) * chain.size;
          const auto to_row = [&](Index number, Pack change) {
            if (to_rows) row[number] += Team::total_of(change);
          };
          const auto to_column = [&](Index field, Pack change) {
            float* column = meeting.column_gradient + field * meeting.stride + c;
            if (to_columns) store(column, load<Pack>(column) + change);
          };
          chain.credit(group.entering, k + i, meeting.at<Pack>(c), rows[i],
                       outer * group.messages[i], to_row, to_column);
        }
      }
      for (int i = 0; to_rows && i < kRows; ++i) {
        pass.backward[in + group.rows[i]] = Team::total_of(sums[i]) * gain;
      }
    };
    // On a GPU a lane owns rows, and then columns, so that no two add to one gradient.
    team.each(jobs, [&](Int job) { sweep(job, 0, meeting.width, true, !Team::kGpu); });
    if constexpr (Learning && Team::kGpu) {
      team.each(meeting.width, [&](Index c) {
        for (Int job = 0; job < jobs; ++job) sweep(job, c, c + 1, false, true);
      });
    }
  }

  template <class Team>
  TP_BODY void score_edges(Team& team, const Pass& pass, Index position) const {
    const Index sources = count(position), targets = count(position + 1);
    if (sources * targets == 1) return;  // its posterior is 1
    const auto posterior = [&](Index edge) {
      const Index first = leaving(pass, position) + edge * chain.components;
      float mass = 0.0f;
      for (Index k = first; k < first + chain.components; ++k) {
        mass += pass.forward[k] * pass.backward[k];
      }
      return larger(mass, 1e-18f);
    };
    team.each(targets, [&](Index target) {
      float of_tag = targets == 1 ? 1.0f : 0.0f;
      for (Index i = 0; targets > 1 && i < sources; ++i) of_tag += posterior(i * targets + target);
      for (Index edge = target; edge < sources * targets; edge += targets) {
        edge_scores(first_edges(position) + edge) += logarithm(posterior(edge) * of_tag);
      }
    });
  }
};

}  // namespace treeproj::grammar
