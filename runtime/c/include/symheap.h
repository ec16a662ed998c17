// symheap: GPU collectives on NVSHMEM's symmetric heap. docs/c.md is the manual.
//
// - A function that fails returns a status other than SYMHEAP_OK, and symheap_last_error says why.
// - "Collective" means that all ranks concerned must make the call, in the same order.
// - Data pointers are device pointers. On the simulator they are host pointers, streams are
//   ignored, and a call has run when it returns.
// - Zero a struct, and set its `size` to its sizeof. Zero is each field's default unless the field
//   says otherwise. Later releases only add fields at the end.
//
// cbindgen made this file from runtime/c/src. Do not edit it.

#ifndef SYMHEAP_H
#define SYMHEAP_H

#include <stddef.h>
#include <stdint.h>

// What cudaStream_t and CUstream point to, so that this file needs no CUDA header.
struct CUstream_st;

// Some ranks and their workspace. Its calls run one after another, even on different streams. So a
// stream must live until the next call has been queued, or the communicator is destroyed.
typedef struct symheap_communicator_t symheap_communicator_t;

// One rank of a job: its GPU and its symmetric heap.
typedef struct symheap_runtime_t symheap_runtime_t;

// SYMHEAP_OK, or one of SYMHEAP_ERROR_*. Later releases may add errors.
typedef int32_t symheap_status_t;

// An element type: one of SYMHEAP_DTYPE_*.
typedef int32_t symheap_dtype_t;

// How elements are combined: one of SYMHEAP_REDUCTION_*.
typedef int32_t symheap_reduction_t;

// How an epilogue quantises: one of SYMHEAP_FORMAT_*. docs/fused.md has the formulas and layouts.
typedef int32_t symheap_format_t;

// What is fused into a sum of bf16, fp16 or fp32. The call's output gets z = sum + residual, and
// each row of that is normalised: y = z * rsqrt(mean(z * z) + eps) * (weight_bias + gamma).
//
// It needs `norm_out`, a `format`, or both. The call's output and `norm_out` may each be the input
// or the residual.
typedef struct symheap_epilogue_t {
  size_t size;
  // The elements in a row. It must divide the call's count.
  size_t hidden;
  // As many elements as the input.
  const void *residual;
  // One row.
  const void *gamma;
  // Gets y, unless it is NULL.
  void *norm_out;
  // Gets y in the `format`. symheap_quantized_bytes gives its size, and that of `scale_out`.
  void *quant_out;
  // Gets the format's scales, if it has any.
  void *scale_out;
  // A float on the device, which is read in place of `scale` when the call runs.
  const float *device_scale;
  // For the formats with groups: 8, 16, 32, 64 or 128.
  size_t group_size;
  symheap_format_t format;
  // For SYMHEAP_FORMAT_FP8 and NVFP4. The default is 1.
  float scale;
  // It has no default: zero is zero.
  float eps;
  // Gemma's norms take 1.
  float weight_bias;
} symheap_epilogue_t;

// All members must name the same method, and the same kind of epilogue.
typedef struct symheap_all_reduce_options_t {
  size_t size;
  // A name from docs/methods.md, such as "two_shot". The default is "auto".
  const char *method;
  const struct symheap_epilogue_t *epilogue;
  // Nonzero lets the kernel start before the previous one ends: programmatic dependent launch.
  int32_t pdl;
  // Nonzero keeps a next kernel that is launched so from starting until this one ends.
  int32_t complete_late;
} symheap_all_reduce_options_t;

// How much of an operand of symheap_all_to_all_v is for each member. Those parts lie one after
// another from its start, and need not fill it. Set either `host` or `device`.
typedef struct symheap_counts_t {
  size_t size;
  // The elements that the operand has room for.
  size_t capacity;
  // A count of elements for each member, which is read before the call returns.
  const size_t *host;
  // The same on the device, read when the call runs, so that each launch of a graph has its own.
  const int64_t *device;
  // The counts on the device are of rows with this many elements. The default is 1.
  size_t device_row;
} symheap_counts_t;

// One send or receive, for symheap_transfer.
typedef struct symheap_message_t {
  size_t size;
  void *data;
  size_t bytes;
  // The member on the other side, which may be this one.
  int peer;
  // Nonzero to send, and zero to receive.
  int32_t is_send;
} symheap_message_t;

// All members must pass the same.
typedef struct symheap_communicator_options_t {
  size_t size;
  // The members' ranks in the runtime, ascending. The default, a count of 0, is all ranks.
  const int *members;
  size_t member_count;
  // The space through which data passes, in chunks if it is larger. The default is 96 MiB.
  size_t scratch_bytes;
  // The most SMs that a collective takes. The default is all.
  size_t max_sms;
  // Nonzero picks only methods whose bits do not depend on the message's size.
  int32_t deterministic;
  // Nonzero keeps programmatic dependent launch from calls other than all-reduces. Set it for
  // communicators that run at the same time.
  int32_t no_pdl;
} symheap_communicator_options_t;

// This rank's place in a communicator.
typedef struct symheap_communicator_info_t {
  size_t size;
  // This rank's number among the members.
  int rank;
  // The number of members.
  int ranks;
  // The number of members that this rank reaches without the network, itself included.
  int domain_ranks;
  // Nonzero on the simulator.
  int32_t is_simulated;
} symheap_communicator_info_t;

// A kind of call: one of SYMHEAP_OPERATION_*.
typedef int32_t symheap_operation_t;

// Where the ranks of one job meet. Copy its bytes to all of them, by any means.
typedef struct symheap_unique_id_t {
  uint8_t bytes[128];
} symheap_unique_id_t;

// All ranks must pass the same.
typedef struct symheap_runtime_options_t {
  size_t size;
  // "cuda" or "sim". The default is the GPU if there is one, and otherwise the simulator.
  const char *backend;
  // The symmetric heap, which holds all workspaces and symmetric memory. The default is 256 MiB.
  size_t heap_bytes;
  // The longest that a collective waits for a rank that makes no progress. The default is 30.
  double timeout_seconds;
  // The same for steps on the host, where ranks may be compiling. The default is 120.
  double setup_timeout_seconds;
} symheap_runtime_options_t;

// Who is at fault for a hang. Its pointers last as long as the runtime's handle.
typedef struct symheap_verdict_t {
  size_t size;
  // A name from docs/hangs.md, such as "not_issued" or "died". NULL if there is no verdict.
  const char *kind;
  // The verdict and its evidence, in sentences.
  const char *text;
  // The ranks at fault, numbered in the runtime and ascending.
  const int *culprits;
  size_t culprit_count;
  // The call's number on its communicator, from 0, or -1 if the ranks were in no call.
  int64_t call;
} symheap_verdict_t;

// Element types. Collectives that only move data move any other type as SYMHEAP_DTYPE_UINT8.
#define SYMHEAP_DTYPE_BF16 1

#define SYMHEAP_DTYPE_FP16 2

#define SYMHEAP_DTYPE_FP32 3

#define SYMHEAP_DTYPE_FP64 4

#define SYMHEAP_DTYPE_INT8 5

#define SYMHEAP_DTYPE_UINT8 6

#define SYMHEAP_DTYPE_INT32 7

#define SYMHEAP_DTYPE_UINT32 8

#define SYMHEAP_DTYPE_INT64 9

#define SYMHEAP_DTYPE_UINT64 10

// Reductions. Integers wrap, and a NaN wins a minimum or a maximum.
#define SYMHEAP_REDUCTION_SUM 0

#define SYMHEAP_REDUCTION_PROD 1

#define SYMHEAP_REDUCTION_MIN 2

#define SYMHEAP_REDUCTION_MAX 3

#define SYMHEAP_REDUCTION_AVG 4

// Kinds of call, for symheap_prepare.
#define SYMHEAP_OPERATION_ALL_REDUCE 1

#define SYMHEAP_OPERATION_ALL_GATHER 2

#define SYMHEAP_OPERATION_REDUCE_SCATTER 3

#define SYMHEAP_OPERATION_BROADCAST 4

#define SYMHEAP_OPERATION_REDUCE 5

#define SYMHEAP_OPERATION_ALL_TO_ALL 6

#define SYMHEAP_OPERATION_ALL_TO_ALL_V 7

#define SYMHEAP_OPERATION_TRANSFER 8

#define SYMHEAP_OPERATION_BARRIER 9

// No quantised output.
#define SYMHEAP_FORMAT_NONE 0

// E4M3 of the value divided by the epilogue's scale.
#define SYMHEAP_FORMAT_FP8 1

// E4M3, with a float scale for each token.
#define SYMHEAP_FORMAT_DYNAMIC_FP8 2

// E4M3, with an exponent byte for each group of elements.
#define SYMHEAP_FORMAT_GROUP_FP8 3

// E4M3, with a float scale for each group of elements.
#define SYMHEAP_FORMAT_GROUP_FP8_F32 4

// NVFP4, with its scales in tiles of 128 tokens by 4, in tiles of 8 by 4, or row by row.
#define SYMHEAP_FORMAT_FP4_128X4 5

#define SYMHEAP_FORMAT_FP4_8X4 6

#define SYMHEAP_FORMAT_FP4_LINEAR 7

// Success.
#define SYMHEAP_OK 0

// An argument is unusable. Nothing was queued.
#define SYMHEAP_ERROR_INVALID_ARGUMENT 1

// This machine, or this release, cannot do what was asked for.
#define SYMHEAP_ERROR_UNSUPPORTED 2

// One rank failed a collective step on the host, so all did.
#define SYMHEAP_ERROR_SETUP 3

// Ranks passed different values where they must agree.
#define SYMHEAP_ERROR_MISMATCH 4

// The job hung or a rank died, and symheap_runtime_verdict says who is at fault.
#define SYMHEAP_ERROR_VERDICT 5

// A wait for another rank expired, and no verdict has come.
#define SYMHEAP_ERROR_TIMEOUT 6

// The communicator was aborted.
#define SYMHEAP_ERROR_ABORTED 7

// The runtime has been destroyed or abandoned.
#define SYMHEAP_ERROR_CLOSED 8

// A library, the device or the operating system failed on this rank.
#define SYMHEAP_ERROR_SYSTEM 9

// A bug in symheap.
#define SYMHEAP_ERROR_INTERNAL 10

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Queues a reduction of every member's `count` elements into every member's `output`, which may
// be the `input`. `options` may be NULL.
//
// Like every call that "queues", it does not wait for the GPU, and can be captured in a CUDA graph.
symheap_status_t symheap_all_reduce(struct symheap_communicator_t *communicator,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    symheap_dtype_t dtype,
                                    symheap_reduction_t reduction,
                                    const struct symheap_all_reduce_options_t *options,
                                    struct CUstream_st *stream);

// The sizes that an epilogue's `quant_out` and `scale_out` need for `tokens` rows. It reads only
// `hidden`, `format` and `group_size`.
symheap_status_t symheap_quantized_bytes(const struct symheap_epilogue_t *epilogue,
                                         size_t tokens,
                                         size_t *quant_bytes,
                                         size_t *scale_bytes);

// Queues a gather of every member's `count` elements into `output`, in rank order. `input` may be
// this rank's slice of `output`.
symheap_status_t symheap_all_gather(struct symheap_communicator_t *communicator,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    symheap_dtype_t dtype,
                                    struct CUstream_st *stream);

// Queues a reduction of every member's `input`, which has `count` elements for each member.
// `output` gets this rank's slice of the result, and may be this rank's slice of `input`.
symheap_status_t symheap_reduce_scatter(struct symheap_communicator_t *communicator,
                                        const void *input,
                                        void *output,
                                        size_t count,
                                        symheap_dtype_t dtype,
                                        symheap_reduction_t reduction,
                                        struct CUstream_st *stream);

// Queues a copy of the `input` of member `root` to every member's `output`, which may be the
// `input`. Only the root's input is read, so the others may pass an ordinary output for it.
symheap_status_t symheap_broadcast(struct symheap_communicator_t *communicator,
                                   const void *input,
                                   void *output,
                                   size_t count,
                                   symheap_dtype_t dtype,
                                   int root,
                                   struct CUstream_st *stream);

// Queues a reduction of every member's `input` into the `output` of member `root`. Only the root's
// output is written, and any member may pass an ordinary input for it.
symheap_status_t symheap_reduce(struct symheap_communicator_t *communicator,
                                const void *input,
                                void *output,
                                size_t count,
                                symheap_dtype_t dtype,
                                symheap_reduction_t reduction,
                                int root,
                                struct CUstream_st *stream);

// Queues an exchange in which slice j of member i's `input` becomes slice i of member j's `output`.
// A slice has `count` elements. The operands must not overlap.
symheap_status_t symheap_all_to_all(struct symheap_communicator_t *communicator,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    symheap_dtype_t dtype,
                                    struct CUstream_st *stream);

// The same with slices of any sizes. What member i sends to j must be what j expects from i.
symheap_status_t symheap_all_to_all_v(struct symheap_communicator_t *communicator,
                                      const void *input,
                                      const struct symheap_counts_t *input_counts,
                                      void *output,
                                      const struct symheap_counts_t *output_counts,
                                      symheap_dtype_t dtype,
                                      struct CUstream_st *stream);

// Queues `count` sends and receives that progress together. Only their peers take part. Messages
// between two members match in order, and must agree in size.
//
// A send ends only when it has been received. So two members that exchange data must each put
// their send and their receive in one call.
symheap_status_t symheap_transfer(struct symheap_communicator_t *communicator,
                                  const struct symheap_message_t *messages,
                                  size_t count,
                                  struct CUstream_st *stream);

// Queues a barrier. Later work on `stream` starts only when every member's stream has reached it.
symheap_status_t symheap_barrier(struct symheap_communicator_t *communicator,
                                 struct CUstream_st *stream);

// Creates a communicator. Collective over its members alone. `options` may be NULL.
symheap_status_t symheap_communicator_create(struct symheap_runtime_t *runtime,
                                             const struct symheap_communicator_options_t *options,
                                             struct symheap_communicator_t **communicator);

// Fills in `info`.
symheap_status_t symheap_communicator_info(const struct symheap_communicator_t *communicator,
                                           struct symheap_communicator_info_t *info);

// Compiles and loads the kernels of one kind of call, which its first use would do otherwise.
// Collective. Across hosts, a call must have been prepared or made before it is captured.
symheap_status_t symheap_prepare(struct symheap_communicator_t *communicator,
                                 symheap_operation_t operation,
                                 symheap_dtype_t dtype,
                                 symheap_reduction_t reduction);

// Waits for `stream`, and then tells whether the communicator's calls succeeded. After a failure,
// the outputs of the call that failed and of all later ones are undefined.
symheap_status_t symheap_synchronize(struct symheap_communicator_t *communicator,
                                     struct CUstream_st *stream);

// The failure that has ended the communicator, or SYMHEAP_OK. It does not wait, and any thread may
// call it.
symheap_status_t symheap_poll_error(const struct symheap_communicator_t *communicator);

// Makes this rank's kernels stop waiting, and fails all further calls. Any thread may call it. The
// handle must still be destroyed.
symheap_status_t symheap_communicator_abort(struct symheap_communicator_t *communicator);

// Waits for the GPU, and releases the workspace and the communicator's symmetric and registered
// memory. Collective, unless the communicator has failed: then it only ends the handle. No graph
// that holds its calls may be launched afterwards.
symheap_status_t symheap_communicator_destroy(struct symheap_communicator_t *communicator);

// Allocates uninitialised symmetric memory, on which the communicator's calls need no copy.
// Collective, with the same size on all members, and all must pass a call the same part of it.
symheap_status_t symheap_alloc(struct symheap_communicator_t *communicator,
                               size_t bytes,
                               void **pointer);

// Lets the members map each other's memory, which then serves as symmetric memory does. Collective,
// with the same size on all members. Keep the memory allocated until it is released.
//
// If one member's memory cannot be shared, calls copy it on all. `is_shared` tells, unless NULL.
symheap_status_t symheap_register(struct symheap_communicator_t *communicator,
                                  void *pointer,
                                  size_t bytes,
                                  int *is_shared);

// Waits for the GPU, and then undoes the symheap_alloc or symheap_register of `pointer`.
// Collective. No graph that uses the memory may be launched afterwards.
symheap_status_t symheap_release(struct symheap_communicator_t *communicator, void *pointer);

// Copies from the host to the device after the stream's earlier work, and waits for that. Local.
symheap_status_t symheap_upload(struct symheap_communicator_t *communicator,
                                void *device,
                                const void *host,
                                size_t bytes,
                                struct CUstream_st *stream);

// Copies from the device to the host after the stream's earlier work, and waits for that. Local.
symheap_status_t symheap_download(struct symheap_communicator_t *communicator,
                                  void *host,
                                  const void *device,
                                  size_t bytes,
                                  struct CUstream_st *stream);

// Makes an id, in one process, which must live until all ranks have started. An id serves once.
symheap_status_t symheap_unique_id(struct symheap_unique_id_t *id);

// Starts rank `rank` of `ranks` on the calling thread's current GPU. Collective over the job.
// If the thread has none, a host's ranks take its GPUs in turn.
// `options` may be NULL. A process can have one runtime on a GPU.
symheap_status_t symheap_runtime_create(const struct symheap_unique_id_t *id,
                                        int rank,
                                        int ranks,
                                        const struct symheap_runtime_options_t *options,
                                        struct symheap_runtime_t **runtime);

// What start-up found amiss without failing, a line for each; usually "". The text lasts as long
// as the runtime's handle.
symheap_status_t symheap_runtime_warnings(const struct symheap_runtime_t *runtime,
                                          const char **warnings);

// Fills in the job's verdict, if it has one. It does not wait, and any thread may call it.
symheap_status_t symheap_runtime_verdict(const struct symheap_runtime_t *runtime,
                                         struct symheap_verdict_t *verdict);

// Waits for the GPU, and frees the heap with all that is in it. Collective over the job. The
// handle ends even if this fails. Communicators that are left give SYMHEAP_ERROR_CLOSED.
symheap_status_t symheap_runtime_destroy(struct symheap_runtime_t *runtime);

// Leaves the job without waiting for anyone, and ends the handle. Queued collectives give up, and
// the heap stays mapped. A process that exits does this by itself.
symheap_status_t symheap_runtime_abandon(struct symheap_runtime_t *runtime);

// Why the calling thread's latest failed call failed. The text lasts until its next one fails.
const char *symheap_last_error(void);

// The library's release, such as "0.1.0".
const char *symheap_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SYMHEAP_H */
