// The C API as a program uses it. It runs on the simulator, where device memory is host memory.
#include <math.h>
#include <symheap.h>

#include "ranks.h"

#define OK(call) CHECK((call) == SYMHEAP_OK)
#define REFUSED(status, words, call) \
  CHECK((call) == SYMHEAP_ERROR_##status && strstr(symheap_last_error(), words))
#define INT32 SYMHEAP_DTYPE_INT32
#define FP32 SYMHEAP_DTYPE_FP32
#define SUM SYMHEAP_REDUCTION_SUM

enum { kRanks = 3, kCount = 37 };

static symheap_runtime_t* runtime;
static symheap_communicator_t* world;

static const char* last_error(void) { return symheap_last_error(); }

static void start(double timeout_seconds) {
  symheap_unique_id_t id;
  if (rank == 0) OK(symheap_unique_id(&id));
  share(0, &id, sizeof id);
  const symheap_runtime_options_t options = {.size = sizeof options,
                                             .backend = "sim",
                                             .heap_bytes = 16 << 20,
                                             .timeout_seconds = timeout_seconds};
  OK(symheap_runtime_create(&id, rank, ranks, &options, &runtime));
  OK(symheap_communicator_create(runtime, NULL, &world));
}

static void stop(void) {
  OK(symheap_synchronize(world, NULL));
  OK(symheap_communicator_destroy(world));
  OK(symheap_runtime_destroy(runtime));
}

static void arithmetic(void) {
  start(120);
  const Type types[] = {{SYMHEAP_DTYPE_BF16, kBrain, 2},   {SYMHEAP_DTYPE_FP16, kIeee, 2},
                        {SYMHEAP_DTYPE_FP32, kIeee, 4},    {SYMHEAP_DTYPE_FP64, kIeee, 8},
                        {SYMHEAP_DTYPE_INT8, kSigned, 1},  {SYMHEAP_DTYPE_UINT8, kUnsigned, 1},
                        {SYMHEAP_DTYPE_INT32, kSigned, 4}, {SYMHEAP_DTYPE_UINT32, kUnsigned, 4},
                        {SYMHEAP_DTYPE_INT64, kSigned, 8}, {SYMHEAP_DTYPE_UINT64, kUnsigned, 8}};
  for (size_t t = 0; t < LENGTH(types); ++t) {
    uint64_t data[kCount] = {0}, expected[kCount] = {0};
    store_terms(types[t], data, expected, kCount);
    OK(symheap_all_reduce(world, data, data, kCount, types[t].code, SYMHEAP_REDUCTION_AVG, 0, 0));
    CHECK(!memcmp(data, expected, sizeof data));
  }

  const int reductions[][2] = {{SUM, 2 + 3 + 4},
                               {SYMHEAP_REDUCTION_PROD, 2 * 3 * 4},
                               {SYMHEAP_REDUCTION_MIN, 2},
                               {SYMHEAP_REDUCTION_MAX, 4}};
  for (size_t r = 0; r < LENGTH(reductions); ++r) {
    int32_t own = rank + 2, result;
    OK(symheap_all_reduce(world, &own, &result, 1, INT32, reductions[r][0], NULL, NULL));
    CHECK(result == reductions[r][1]);
  }
  stop();
}

static void exchange_unequal_slices(void) {
  // Rank r sends 2 * (r + p) elements to rank p.
  int32_t input[32], output[32];
  size_t counts[kRanks];
  int64_t rows[kRanks];
  FILL(rows, ranks, rank + i);
  FILL(counts, ranks, 2 * rows[i]);
  for (int peer = 0, at = 0; peer < ranks; at += counts[peer++]) {
    FILL(input + at, counts[peer], 100 * rank + 10 * peer + i);
  }
  const symheap_counts_t sent = {.size = sizeof sent, .capacity = 32, .host = counts};
  const symheap_counts_t received = {
      .size = sizeof received, .capacity = 32, .device = rows, .device_row = 2};
  OK(symheap_all_to_all_v(world, input, &sent, output, &received, INT32, NULL));
  for (int peer = 0, at = 0; peer < ranks; at += counts[peer++]) {
    CHECK_EACH(output + at, counts[peer], 100 * peer + 10 * rank + i);
  }
}

static void collectives(void) {
  start(120);
  int32_t one[kCount], all[kRanks * kCount], other[kRanks * kCount];
  FILL(one, kCount, rank * kCount + i);
  OK(symheap_prepare(world, SYMHEAP_OPERATION_BARRIER, INT32, SUM));
  OK(symheap_barrier(world, NULL));
  OK(symheap_all_gather(world, one, all, kCount, INT32, NULL));
  CHECK_EACH(all, ranks * kCount, i);
  OK(symheap_reduce_scatter(world, all, one, kCount, INT32, SUM, NULL));
  CHECK_EACH(one, kCount, ranks * (rank * kCount + i));
  OK(symheap_all_to_all(world, all, other, kCount, INT32, NULL));
  CHECK_EACH(other, ranks * kCount, rank * kCount + i % kCount);
  OK(symheap_broadcast(world, other, one, kCount, INT32, 2, NULL));
  CHECK_EACH(one, kCount, 2 * kCount + i);
  OK(symheap_reduce(world, all, one, kCount, INT32, SUM, 1, NULL));
  CHECK_EACH(one, kCount, rank == 1 ? ranks * i : 2 * kCount + i);
  exchange_unequal_slices();

  int previous = -1;
  const symheap_message_t ring[] = {
      {sizeof *ring, &rank, sizeof rank, (rank + 1) % ranks, 1},
      {sizeof *ring, &previous, sizeof previous, (rank + ranks - 1) % ranks, 0}};
  OK(symheap_transfer(world, ring, 2, NULL));
  CHECK(previous == (rank + ranks - 1) % ranks);

  if (rank != 1) {
    const int members[] = {0, 2};
    const symheap_communicator_options_t options = {
        .size = sizeof options, .members = members, .member_count = 2, .max_sms = 1};
    symheap_communicator_t* pair;
    symheap_communicator_info_t info = {.size = sizeof info};
    OK(symheap_communicator_create(runtime, &options, &pair));
    OK(symheap_communicator_info(pair, &info));
    CHECK(info.rank == rank / 2 && info.ranks == 2 && info.domain_ranks == 2 && info.is_simulated);
    OK(symheap_all_gather(pair, &rank, all, 1, INT32, NULL));
    CHECK_EACH(all, 2, members[i]);
    OK(symheap_communicator_destroy(pair));
  }
  stop();
}

static void memory(void) {
  start(120);
  float values[kCount], own[kCount];
  void *symmetric, *too_much;
  FILL(values, kCount, rank + i);
  OK(symheap_alloc(world, sizeof values, &symmetric));
  OK(symheap_upload(world, symmetric, values, sizeof values, NULL));
  const symheap_all_reduce_options_t options = {.size = sizeof options, .method = "two_shot"};
  OK(symheap_all_reduce(world, symmetric, symmetric, kCount, FP32, SUM, &options, NULL));
  OK(symheap_download(world, values, symmetric, sizeof values, NULL));
  CHECK_EACH(values, kCount, 3 + 3 * i);
  REFUSED(INVALID_ARGUMENT, "ends after",
          symheap_all_reduce(world, symmetric, values, kCount + 1, FP32, SUM, NULL, NULL));
  REFUSED(SETUP, "heap_bytes", symheap_alloc(world, 32 << 20, &too_much));

  // The simulator cannot share a stack, so calls must fall back on copying it.
  int is_shared = 1;
  OK(symheap_register(world, own, sizeof own, &is_shared));
  CHECK(!is_shared);
  OK(symheap_all_reduce(world, values, own, kCount, FP32, SUM, NULL, NULL));
  CHECK_EACH(own, kCount, 3 * values[i]);

  REFUSED(INVALID_ARGUMENT, "rank 1", symheap_release(world, rank == 1 ? values : own));
  OK(symheap_release(world, own));
  OK(symheap_release(world, symmetric));
  stop();
}

static void epilogue(void) {
  start(120);
  // Each row of z is +-4, so y is +-(weight_bias + gamma) * 4 / sqrt(16 + eps).
  enum { kTokens = 2, kHidden = 16, kAll = kTokens * kHidden };
  float *input, *residual, *gamma, *norm, *scale,
      **all[] = {&input, &residual, &gamma, &norm, &scale};
  for (size_t i = 0; i < LENGTH(all); ++i) CHECK(!posix_memalign((void**)all[i], 16, 4 * kAll));
  uint64_t words[kAll / 8];
  uint8_t* quantized = (uint8_t*)words;
  FILL(gamma, kHidden, 3);
  symheap_epilogue_t fused = {.size = sizeof fused,
                              .hidden = kHidden,
                              .residual = residual,
                              .gamma = gamma,
                              .norm_out = norm,
                              .quant_out = quantized,
                              .format = SYMHEAP_FORMAT_FP8,
                              .scale = 2,
                              .eps = 48,
                              .weight_bias = 1};
  const symheap_all_reduce_options_t options = {.size = sizeof options, .epilogue = &fused};
  // In E4M3, 0x38 is 1 and 0x40 is 2.
  for (int byte = 0x38; byte <= 0x40; byte += 8, *scale = 1, fused.device_scale = scale) {
    FILL(input, kAll, i % 2 ? -1 : 1);
    FILL(residual, kAll, input[i]);
    OK(symheap_all_reduce(world, input, residual, kAll, FP32, SUM, &options, NULL));
    CHECK_EACH(residual, kAll, i % 2 ? -4 : 4);
    CHECK_EACH(norm, kAll, i % 2 ? -2 : 2);
    CHECK_EACH(quantized, kAll, i % 2 ? byte | 0x80 : byte);
  }

  const size_t sizes[][3] = {{SYMHEAP_FORMAT_NONE, 0, 0},
                             {SYMHEAP_FORMAT_FP8, 256, 0},
                             {SYMHEAP_FORMAT_DYNAMIC_FP8, 256, 8},
                             {SYMHEAP_FORMAT_GROUP_FP8, 256, 24},
                             {SYMHEAP_FORMAT_GROUP_FP8_F32, 256, 120},
                             {SYMHEAP_FORMAT_FP4_128X4, 128, 1024},
                             {SYMHEAP_FORMAT_FP4_8X4, 128, 64},
                             {SYMHEAP_FORMAT_FP4_LINEAR, 128, 16}};
  size_t quant_bytes, scale_bytes;
  fused.hidden = 128, fused.group_size = 16;
  for (size_t f = 0; f < LENGTH(sizes); ++f) {
    fused.format = (symheap_format_t)sizes[f][0];
    OK(symheap_quantized_bytes(&fused, kTokens, &quant_bytes, &scale_bytes));
    CHECK(quant_bytes == sizes[f][1] && scale_bytes == sizes[f][2]);
  }
  fused.hidden = 0;
  REFUSED(INVALID_ARGUMENT, "hidden",
          symheap_all_reduce(world, input, residual, kAll, FP32, SUM, &options, NULL));
  stop();
}

static void refuse_bad_starts(void) {
  symheap_unique_id_t id = {{0}};
  REFUSED(INVALID_ARGUMENT, "invalid id", symheap_unique_id(NULL));
  REFUSED(INVALID_ARGUMENT, "invalid id", symheap_runtime_create(&id, 0, 1, NULL, &runtime));
  OK(symheap_unique_id(&id));
  REFUSED(INVALID_ARGUMENT, "rank", symheap_runtime_create(&id, 1, 1, NULL, &runtime));
  REFUSED(INVALID_ARGUMENT, "ranks", symheap_runtime_create(&id, 0, -1, NULL, &runtime));
  symheap_runtime_options_t options = {0};
  REFUSED(INVALID_ARGUMENT, "sizeof", symheap_runtime_create(&id, 0, 1, &options, &runtime));
  options.size = sizeof options, options.timeout_seconds = NAN;
  REFUSED(INVALID_ARGUMENT, "timeout", symheap_runtime_create(&id, 0, 1, &options, &runtime));
  options.backend = "tpu";
  REFUSED(INVALID_ARGUMENT, "tpu", symheap_runtime_create(&id, 0, 1, &options, &runtime));
  CHECK(!runtime);
}

// As a program sees it that was built against a later header.
static void accept_larger_structs(void) {
  struct {
    symheap_communicator_info_t known;
    int64_t later;
  } info = {{.size = sizeof info}, 7};
  OK(symheap_communicator_info(world, &info.known));
  CHECK(info.known.size == sizeof info && info.known.ranks == 1 && info.later == 7);

  int sent = 5, received = 0;
  struct {
    symheap_message_t known;
    int64_t later;
  } messages[] = {{{sizeof *messages, &sent, sizeof sent, 0, 1}, 0},
                  {{sizeof *messages, &received, sizeof received, 0, 0}, 1}};
  REFUSED(UNSUPPORTED, "later symheap", symheap_transfer(world, &messages->known, 2, NULL));
  messages[1].later = 0;
  OK(symheap_transfer(world, &messages->known, 2, NULL));
  CHECK(received == 5);
}

static void refusals(void) {
  refuse_bad_starts();
  start(120);
  accept_larger_structs();
  float x[4] = {0};
  const symheap_all_reduce_options_t unknown = {.size = sizeof unknown, .method = "ring"};
  const symheap_counts_t neither = {.size = sizeof neither};
  REFUSED(INVALID_ARGUMENT, "ring", symheap_all_reduce(world, x, x, 4, FP32, SUM, &unknown, NULL));
  REFUSED(INVALID_ARGUMENT, "dtype", symheap_all_reduce(world, x, x, 4, 0, SUM, NULL, NULL));
  REFUSED(INVALID_ARGUMENT, "reduction", symheap_all_reduce(world, x, x, 4, FP32, -1, NULL, NULL));
  REFUSED(INVALID_ARGUMENT, "output", symheap_all_reduce(world, x, NULL, 4, FP32, SUM, NULL, NULL));
  REFUSED(INVALID_ARGUMENT, "aligned", symheap_reduce(world, (char*)x + 1, x, 1, FP32, SUM, 0, 0));
  REFUSED(INVALID_ARGUMENT, "1 TiB", symheap_all_gather(world, x, x, SIZE_MAX, FP32, NULL));
  REFUSED(INVALID_ARGUMENT, "root", symheap_broadcast(world, x, x, 4, FP32, -1, NULL));
  REFUSED(INVALID_ARGUMENT, "host", symheap_all_to_all_v(world, x, &neither, x, &neither, FP32, 0));
  REFUSED(INVALID_ARGUMENT, "messages", symheap_transfer(world, NULL, 1, NULL));
  REFUSED(INVALID_ARGUMENT, "null", symheap_barrier(NULL, NULL));
  REFUSED(INVALID_ARGUMENT, "never was", symheap_barrier((symheap_communicator_t*)runtime, NULL));
  OK(symheap_poll_error(world));

  symheap_communicator_t* aborted;
  OK(symheap_communicator_create(runtime, NULL, &aborted));
  OK(symheap_communicator_abort(aborted));
  REFUSED(ABORTED, "aborted", symheap_barrier(aborted, NULL));
  OK(symheap_communicator_destroy(aborted));
  REFUSED(INVALID_ARGUMENT, "destroyed", symheap_communicator_destroy(aborted));
  OK(symheap_poll_error(world));

  OK(symheap_runtime_destroy(runtime));
  REFUSED(INVALID_ARGUMENT, "destroyed", symheap_runtime_abandon(runtime));
  REFUSED(CLOSED, "destroyed", symheap_barrier(world, NULL));
  OK(symheap_communicator_destroy(world));
}

static void skipped_call(void) {
  start(5);
  const char* warnings;
  symheap_verdict_t verdict = {.size = sizeof verdict};
  OK(symheap_runtime_warnings(runtime, &warnings));
  OK(symheap_runtime_verdict(runtime, &verdict));
  CHECK(!verdict.kind && !*warnings);
  meet();
  if (rank == 0) OK(symheap_barrier(world, NULL));
  while (symheap_poll_error(world) != SYMHEAP_ERROR_VERDICT) usleep(10000);

  OK(symheap_runtime_verdict(runtime, &verdict));
  CHECK(verdict.culprit_count == 1 && verdict.culprits[0] == 1 && verdict.call == 0);
  CHECK(!strcmp(verdict.kind, "not_issued") && strstr(verdict.text, "rank 1"));
  REFUSED(VERDICT, verdict.text, symheap_synchronize(world, NULL));
  meet();
  OK(symheap_communicator_destroy(world));
  OK(symheap_runtime_abandon(runtime));
}

int main(int argc, char** argv) {
  const Scenario scenarios[] = {{"arithmetic", arithmetic}, {"collectives", collectives},
                                {"memory", memory},         {"epilogue", epilogue},
                                {"refusals", refusals},     {"skipped_call", skipped_call}};
  return run_scenario(argc, argv, scenarios, LENGTH(scenarios));
}
