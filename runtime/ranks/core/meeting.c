#include "ranks/core/meeting.h"

#include "ranks/integers.h"
#include "ranks/status.h"
#include "ranks/transport/digest.h"
#include "ranks/transport/streams.h"

#include <inttypes.h>

typedef struct tilemlp_report {
  uint64_t magic, hashes[TILEMLP_TOPICS];
  tilemlp_copies copies;
  tilemlp_demand demand;
  tilemlp_status failure;
} tilemlp_report;

/* Tells a report from the data of some other collective that ran in its place. */
static const uint64_t MAGIC = UINT64_C(0x74696c656d6c7000) + TILEMLP_RUNTIME_VERSION;

void tilemlp_open_meeting(tilemlp_meeting *meeting, tilemlp_transport *transport) {
  const int64_t bytes = transport->count * (int64_t)sizeof(tilemlp_report);
  *meeting = (tilemlp_meeting){.transport = transport};
  meeting->device_reports = tilemlp_allocate(transport, bytes, "the ranks' reports");
  meeting->reports = transport->device->allocate_pinned(bytes);
  if (!meeting->reports) tilemlp_check_device(transport, "no pinned host memory");
}

void tilemlp_close_meeting(tilemlp_meeting *meeting) {
  tilemlp_free(meeting->transport, meeting->device_reports);
  meeting->transport->device->free_pinned(meeting->reports);
}

void tilemlp_mention(tilemlp_meeting *meeting, tilemlp_topic topic, uint64_t value) {
  meeting->hashes[topic] = tilemlp_hash(meeting->hashes[topic], value);
}

/* One all-gather along each axis. */
static void exchange_reports(const tilemlp_meeting *meeting) {
  tilemlp_transport *transport = meeting->transport;
  const tilemlp_ranks_config *config = &transport->config;
  void *stream = config->collective_stream;
  const int64_t bytes = sizeof(tilemlp_report);
  tilemlp_report *all = meeting->device_reports;
  tilemlp_report *own = all + transport->rank;
  tilemlp_report *row = own - config->tensor.rank;
  tilemlp_copy_bytes(transport, own, meeting->reports + transport->rank, bytes, stream);
  tilemlp_all_gather(transport, &config->tensor, own, row, bytes);
  tilemlp_all_gather(transport, &config->data, row, all, config->tensor.ranks * bytes);
  tilemlp_copy_bytes(transport, meeting->reports, all, transport->count * bytes, stream);
  tilemlp_drain(transport, stream);
}

static tilemlp_status find_stranger(const tilemlp_meeting *meeting) {
  for (int32_t rank = 0; rank < meeting->transport->count; rank++) {
    if (meeting->reports[rank].magic == MAGIC) continue;
    return tilemlp_error(TILEMLP_PEER_ERROR,
                         "rank %" PRId32 " is out of step: it has made different calls", rank);
  }
  return tilemlp_ok();
}

/* A rank that has failed hears of its own failure, with its own code. */
static tilemlp_status find_failure(const tilemlp_meeting *meeting) {
  const tilemlp_transport *transport = meeting->transport;
  int32_t rank = tilemlp_has_failed(transport) ? transport->rank : 0;
  while (rank < transport->count && meeting->reports[rank].failure.code == TILEMLP_OK) rank++;
  if (rank == transport->count) return tilemlp_ok();
  const tilemlp_status *failure = &meeting->reports[rank].failure;
  return tilemlp_error(rank == transport->rank ? failure->code : TILEMLP_PEER_ERROR,
                       "rank %" PRId32 ": %s", rank, failure->message);
}

static tilemlp_status find_difference(const tilemlp_meeting *meeting) {
  static const char *const topics[TILEMLP_TOPICS] = {
      "config",         "specs",
      "ties",           "parameters (number, shapes, types, groups or frozen ones)",
      "gather formats", "calls (their order, or the options of a micro-batch)"};
  const tilemlp_transport *transport = meeting->transport;
  const tilemlp_report *reports = meeting->reports;
  for (int topic = 0; topic < TILEMLP_TOPICS; topic++) {
    for (int32_t rank = 1; rank < transport->count; rank++) {
      if (reports[rank].hashes[topic] == reports[0].hashes[topic]) continue;
      return tilemlp_error(TILEMLP_PEER_ERROR, "rank %" PRId32 " differs from rank 0 in its %s",
                           rank, topics[topic]);
    }
  }
  for (int32_t rank = 1; transport->config.replicated_tokens && rank < transport->count; rank++) {
    const int32_t first = rank - (rank % transport->config.tensor.ranks);
    if (reports[rank].demand.tokens == reports[first].demand.tokens) continue;
    return tilemlp_error(TILEMLP_PEER_ERROR,
                         "tokens are replicated, but rank %" PRId32 " has %" PRId64
                         " and rank %" PRId32 " has %" PRId64,
                         rank, reports[rank].demand.tokens, first, reports[first].demand.tokens);
  }
  return tilemlp_ok();
}

static tilemlp_status judge(const tilemlp_meeting *meeting) {
  tilemlp_transport *transport = meeting->transport;
  if (!tilemlp_is_broken(transport)) tilemlp_note_fatal(transport, find_stranger(meeting));
  if (tilemlp_is_broken(transport)) {
    /* An earlier failure here is the likely reason why the others never came. */
    return tilemlp_error(transport->broken.code, "rank %" PRId32 ": %s", transport->rank,
                         transport->failure.message);
  }
  TILEMLP_TRY(find_failure(meeting));
  return find_difference(meeting);
}

tilemlp_status tilemlp_meet(tilemlp_meeting *meeting, tilemlp_demand *demand) {
  tilemlp_transport *transport = meeting->transport;
  if (tilemlp_is_broken(transport)) return judge(meeting);
  tilemlp_report *own = &meeting->reports[transport->rank];
  *own = (tilemlp_report){
      .magic = MAGIC, .copies = meeting->copies, .demand = *demand, .failure = transport->failure};
  memcpy(own->hashes, meeting->hashes, sizeof own->hashes);
  if (transport->count > 1) exchange_reports(meeting);

  const tilemlp_status verdict = judge(meeting);
  if (tilemlp_is_broken(transport)) return verdict;
  transport->failure = tilemlp_ok();
  meeting->hashes[TILEMLP_TOPIC_CALLS] = 0;
  meeting->copies = (tilemlp_copies){0};

  const tilemlp_report *row = own - transport->config.tensor.rank;
  for (int32_t i = 0; i < transport->config.tensor.ranks; i++) {
    demand->tokens = tilemlp_max(demand->tokens, row[i].demand.tokens);
    demand->most_rows = tilemlp_min(demand->most_rows, row[i].demand.most_rows);
    demand->least_tiles = tilemlp_max(demand->least_tiles, row[i].demand.least_tiles);
  }
  return verdict;
}

bool tilemlp_copies_differed(const tilemlp_meeting *meeting, int32_t *rank, int32_t *other) {
  const tilemlp_report *reports = meeting->reports;
  for (*rank = 1; *rank < meeting->transport->count; ++*rank) {
    *other = *rank % meeting->transport->config.tensor.ranks;
    if (reports[*rank].copies.data != reports[*other].copies.data) return true;
    *other = *rank - *other;
    if (reports[*rank].copies.tensor != reports[*other].copies.tensor) return true;
  }
  return false;
}
