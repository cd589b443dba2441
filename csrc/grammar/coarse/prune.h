// Inside-outside with a plain PCFG, and the anchored steps whose posterior reaches a threshold.
#pragma once

#include "grammar/coarse/anchors.h"

namespace treeproj::grammar {

struct Prune : Kernel {
  static constexpr const char* kName = "prune";
  static constexpr int kLanes = kCoarseLanes;

  CoarseGrammar grammar;
  View<const float, 2> lexical;          // [tokens, symbols]
  Optional<const float, 3> span_scores;  // [sentences, words, words], added to log weights
  // [spans, symbols], by first word and then last: added to the log weight of each such node.
  Optional<const float, 2> potentials;
  // [sentences + 1] offsets: of tokens, of spans, of anchors and into the workspace
  View<const Index, 1> tokens, spans, capacities, homes;
  Optional<float, 1> workspace;  // without it, charts are in a CPU thread's scratch
  Int longest;
  float threshold;
  Int limit;  // of anchors a word, to which a threshold above 0 is raised; 0 is none
  View<Index, 1> anchors;
  // [sentences, 2]: the anchors, which past the capacity are not written, and how many of them are
  // in order. The others may be repeats.
  View<Index, 2> counts;
  View<float, 1> log_inside;
  TP_FIELDS(grammar, lexical, span_scores, potentials, tokens, spans, capacities, homes, workspace,
            longest, threshold, limit, anchors, counts, log_inside)

  Index items() const { return counts.shape[0]; }
  Index floats(Index n) const { return coarse_floats(grammar, n) + anchoring_floats(n); }
  Index scratch_bytes() const { return workspace ? 0 : sizeof(float) * floats(longest); }

  void check() const {
    grammar.check();
    require(lexical.shape[1] == grammar.symbols() &&
                (!potentials || potentials.shape[1] == grammar.symbols()),
            "lexical and potentials must have a column for each symbol");
    require(tokens.has_shape(items() + 1) && spans.has_shape(items() + 1) &&
                capacities.has_shape(items() + 1) && homes.has_shape(items() + 1) &&
                counts.shape[1] == 2 && log_inside.has_shape(items()) &&
                within(0, longest, kMaxWords),
            "the batch's tables disagree");
    require(!span_scores || span_scores.has_shape(items(), longest, longest),
            "span_scores must be [sentences, words, words]");
  }

  void check_indices() const {
    grammar.check_indices();
    const auto ascend = [](const View<const Index, 1>& offsets, Index i, Index size) {
      return offsets(i) >= 0 && offsets(i + 1) >= offsets(i) && offsets(i + 1) <= size;
    };
    for (Index i = 0; i < items(); ++i) {
      require(ascend(tokens, i, lexical.shape[0]) && ascend(capacities, i, anchors.shape[0]) &&
                  within(tokens(i + 1) - tokens(i) - 1, 1, longest),
              "a sentence is out of range");
      const Index n = tokens(i + 1) - tokens(i);
      require(!potentials || within(spans(i), first_span(n, n), potentials.shape[0]),
              "a sentence lacks its potentials");
      require(!workspace ||
                  (ascend(homes, i, workspace.shape[0]) && homes(i + 1) - homes(i) >= floats(n)),
              "workspace is too small");
    }
  }

  template <class Team>
  TP_BODY void run(Team& team, Index item) const {
    const FlushDenormals flush;
    CoarseSentence sentence{tokens(item + 1) - tokens(item), lexical, {}, potentials};
    const Index n = sentence.words;
    sentence.lexical.data = lexical.row(tokens(item));
    if (potentials) sentence.potentials.data = potentials.row(spans(item));
    if (span_scores) {
      sentence.span_scores = {span_scores.row(item), {n, n}, {span_scores.stride[1], 1}};
    }
    float* memory = workspace ? workspace.row(homes(item)) : team.template scratch<float>();
    CoarseChart<Team> chart(grammar, n, memory);
    const float total = chart.fill(team, sentence);
    if (team.leader()) log_inside(item) = total, counts(item, 0) = counts(item, 1) = 0;
    if (!(chart.total > 0.0f)) return;

    Anchoring<Team> kept(team, chart, memory + coarse_floats(grammar, n),
                         anchors.row(capacities(item)), capacities(item + 1) - capacities(item));
    const bool is_bounded = limit > 0 && threshold > 0;
    const Index most = is_bounded ? Index(limit) * larger(n, +kShortSentence) : INT64_MAX;
    float least = threshold;
    while (!kept.keep_above(team, least, most)) least *= 3;
    team.sync();
    if (!team.leader()) return;
    counts(item, 1) = kept.count;
    // What is left of very many even trees may hold no whole one, and to try again is slow.
    if (is_bounded && (least > threshold || n > kLongSentence)) kept.add_a_likely_tree();
    counts(item, 0) = kept.count;
  }

 private:
  static constexpr Index kShortSentence = 20, kLongSentence = 128;
};

}  // namespace treeproj::grammar
