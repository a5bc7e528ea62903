/* Agree and finish both hold a meeting: each rank gets every rank's report, and so they all reach
 * the same verdict. */
#include "internal.h"

#include <inttypes.h>

/* Tells a report from the data of some other collective that ran in its place. */
static const uint64_t MAGIC = UINT64_C(0x74696c656d6c7000) + TILEMLP_RUNTIME_VERSION;

/* One all-gather along each axis. */
static void exchange_reports(tilemlp_ranks *ranks) {
  const tilemlp_ranks_config *config = &ranks->config;
  const int64_t bytes = sizeof(tilemlp_report);
  tilemlp_report *all = ranks->device_reports;
  tilemlp_report *own = all + ranks->rank;
  tilemlp_report *row = own - config->tensor.rank;
  tilemlp_copy_bytes(ranks, own, ranks->reports + ranks->rank, bytes, config->collective_stream);
  tilemlp_communicate(ranks, &config->tensor,
                      (tilemlp_collective){
                          .kind = TILEMLP_ALL_GATHER, .send = own, .receive = row, .count = bytes});
  tilemlp_communicate(ranks, &config->data,
                      (tilemlp_collective){.kind = TILEMLP_ALL_GATHER,
                                           .send = row,
                                           .receive = all,
                                           .count = config->tensor.ranks * bytes});
  tilemlp_copy_bytes(ranks, ranks->reports, all, ranks->count * bytes, config->collective_stream);
  tilemlp_drain(ranks, config->collective_stream);
}

static tilemlp_status find_stranger(const tilemlp_ranks *ranks) {
  for (int32_t rank = 0; rank < ranks->count; rank++) {
    if (ranks->reports[rank].magic == MAGIC) continue;
    return tilemlp_error(TILEMLP_PEER_ERROR,
                         "rank %" PRId32 " is out of step: it has made different calls", rank);
  }
  return tilemlp_ok();
}

/* A rank that has failed hears of its own failure, with its own code. */
static tilemlp_status find_failure(const tilemlp_ranks *ranks) {
  int32_t rank = tilemlp_has_failed(ranks) ? ranks->rank : 0;
  while (rank < ranks->count && ranks->reports[rank].failure.code == TILEMLP_OK) rank++;
  if (rank == ranks->count) return tilemlp_ok();
  const tilemlp_status *failure = &ranks->reports[rank].failure;
  return tilemlp_error(rank == ranks->rank ? failure->code : TILEMLP_PEER_ERROR,
                       "rank %" PRId32 ": %s", rank, failure->message);
}

static tilemlp_status find_difference(const tilemlp_ranks *ranks) {
  static const char *const topics[TILEMLP_TOPICS] = {
      "config",         "specs",
      "ties",           "parameters (number, shapes, types, groups or frozen ones)",
      "gather formats", "calls (their order, or the options of a micro-batch)"};
  const tilemlp_report *reports = ranks->reports;
  for (int topic = 0; topic < TILEMLP_TOPICS; topic++) {
    for (int32_t rank = 1; rank < ranks->count; rank++) {
      if (reports[rank].hashes[topic] == reports[0].hashes[topic]) continue;
      return tilemlp_error(TILEMLP_PEER_ERROR, "rank %" PRId32 " differs from rank 0 in its %s",
                           rank, topics[topic]);
    }
  }
  for (int32_t rank = 1; ranks->config.replicated_tokens && rank < ranks->count; rank++) {
    const int32_t first = rank - (rank % ranks->config.tensor.ranks);
    if (reports[rank].demand.tokens == reports[first].demand.tokens) continue;
    return tilemlp_error(TILEMLP_PEER_ERROR,
                         "tokens are replicated, but rank %" PRId32 " has %" PRId64
                         " and rank %" PRId32 " has %" PRId64,
                         rank, reports[rank].demand.tokens, first, reports[first].demand.tokens);
  }
  return tilemlp_ok();
}

static tilemlp_status judge(tilemlp_ranks *ranks) {
  if (ranks->broken.code == TILEMLP_OK) tilemlp_note_fatal(ranks, find_stranger(ranks));
  if (ranks->broken.code != TILEMLP_OK) {
    /* An earlier failure here is the likely reason why the others never came. */
    return tilemlp_error(ranks->broken.code, "rank %" PRId32 ": %s", ranks->rank,
                         ranks->failure.message);
  }
  TILEMLP_TRY(find_failure(ranks));
  return find_difference(ranks);
}

tilemlp_status tilemlp_meet(tilemlp_ranks *ranks, tilemlp_demand *demand) {
  if (ranks->broken.code != TILEMLP_OK) return judge(ranks);
  tilemlp_report *own = &ranks->reports[ranks->rank];
  *own = (tilemlp_report){.magic = MAGIC, .demand = *demand, .failure = ranks->failure};
  for (int topic = 0; topic < TILEMLP_TOPICS; topic++) own->hashes[topic] = ranks->hashes[topic];
  if (ranks->count > 1) exchange_reports(ranks);

  const tilemlp_status verdict = judge(ranks);
  if (ranks->broken.code != TILEMLP_OK) return verdict;
  ranks->failure = tilemlp_ok();
  ranks->hashes[TILEMLP_TOPIC_CALLS] = 0;

  const tilemlp_report *row = own - ranks->config.tensor.rank;
  for (int32_t i = 0; i < ranks->config.tensor.ranks; i++) {
    demand->tokens = tilemlp_max(demand->tokens, row[i].demand.tokens);
    demand->most_rows = tilemlp_min(demand->most_rows, row[i].demand.most_rows);
    demand->least_tiles = tilemlp_max(demand->least_tiles, row[i].demand.least_tiles);
  }
  return verdict;
}
