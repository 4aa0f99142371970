// What the bindings and the kernels agree on. Activations are float32 and row-major.
#pragma once

#include <cstddef>
#include <cstdint>

namespace trunkline {

enum class Dtype { float32, bfloat16, float16, int8 };  // int8 is for pools alone

// Equal stretches of memory, end to end, that are read side by side.
struct Streams {
  const char* start;
  size_t bytes;  // of each
  int count;
};

// What a matmul reads first, and so what is worth prefetching before it starts.
struct FirstRead {
  Streams weights;
  const char* channel_scales;
  size_t channel_bytes;
};

struct Format;

// A weight packed in panels. A panel is two vectors of outputs wide, and all of the inputs deep.
struct Matrix {
  const Format* format;
  int outputs;
  int inputs;
  bool gated;      // a panel's first vector holds gates, and its second what they multiply
  bool centered;   // each row is stored less a multiple of the mean row; set by `pack`
  char* memory;    // zeroed, and aligned to a cache line
  FirstRead next;  // of the weight that is probably multiplied after this one, if any
};

// Consecutive rows of a matmul's output that share a weight.
struct RowGroup {
  const Matrix* matrix;
  int rows;
};

struct Matmul {
  const RowGroup* groups;  // whose matrices differ only in their memory
  int group_count;
  const float* input;
  const int32_t* sources;  // the input row for each output row; null if they are the same
  float* output;
  bool gelu;  // in place of SiLU, if the matrices are gated
};

// One entry in the table of weight formats, which is in matmul/formats.h.
struct Format {
  const char* name;
  Dtype dtype;  // the model's, which chooses the arithmetic
  size_t (*packed_bytes)(const Matrix&);
  FirstRead (*first_read)(const Matrix&);
  void (*pack)(Matrix&, const void* const* rows, Dtype source);
  void (*embed)(const Matrix&, const int32_t* tokens, int rows, float* output);
  void (*multiply)(const Matmul&);
};

// As in kernels/interface.py.
struct Activation {
  enum Kind { silu, gelu, clamped_silu, squared_relu } kind;
  float sharpness, limit;
};

struct Heads {
  int query;
  int key_value;
  int dim;
  int group() const { return query / key_value; }
};

// One layer's keys and values, each [heads, slots, dim]. In int8, a scale follows each `dim` codes.
constexpr int kScaleBytes = sizeof(float);
struct Pool {
  Dtype dtype;
  char* keys;
  char* values;
  int heads;
  int64_t slots;
  int dim;
  const float *key_channel_scales, *value_channel_scales;  // for int8: [heads, dim]
};

// What happens to query and key heads before attention.
struct Rotation {
  const float* angles;  // [rows, turned]: cosines, then sines
  int turned;
  const float* query_norm;  // null for none
  const float* key_norm;
  const float* value_norm;
  float eps;
};

// Some query rows of one head group against some keys.
struct AttentionTask {
  const int32_t* slots;
  int position;  // of the first key
  int keys;
  int visible;  // keys that the first row sees; each later row sees one more, up to `keys`
  int window;   // of those, a row sees only the last so many
  int head;
  int first_row;
  int rows;
  int first_part;  // where its rows' results wait to be merged; negative if they are final
};

struct Attention {
  Heads heads;
  Pool pool;
  const float* queries;
  float score_divisor;
  const float* sinks;  // a score for each query head; null for none
  float* output;  // [rows, query heads, dim]
  float* parts;   // [parts, query heads, partial_size(dim)]
};

// One task's results for a row that several cover.
struct Part {
  int index;
  int position;  // of the task's first key
};

// A query's partial result is its best score, its total weight, and then its weighted sum of values. These sizes are
// in floats, with room for any variant's vectors.
constexpr int kPartialHeader = 16;
static constexpr int partial_size(int dim) { return kPartialHeader + (dim + 31) / 32 * 32; }

// As in kernels/interface.py.
struct StateUpdate {
  int first_row;
  int rows;
  int position;
  int source;
  int target;
};

// One recurrent layer's state for each working slot.
struct States {
  float* data;
  int slots;
  int64_t stride;
};

// A step's updates, in chains that may run at once, and one layer's states.
struct Recurrence {
  const StateUpdate* updates;
  const int32_t* chain_starts;  // and then the last chain's end
  int chains;
  States states;
};

struct Convolution {
  const float* input;
  const float* weight;
  const float* bias;  // null for none
  int taps;
  int channels;
  bool gated;
  float* output;
};

struct DeltaRule {
  const float *qkv, *gates, *z;
  const float *decay_rate, *decay_bias, *norm;
  float eps;
  int key_heads, key_dim, value_heads, value_dim;
  bool tiled_heads;
  float* output;
};

struct MambaScan {
  const float *xbc, *steps, *z;
  const float *decay_rate, *step_bias, *skip, *norm;
  float eps, least_step, most_step;
  int heads, head_dim, groups, state_dim;
  float* output;
};

struct Filters {
  float temperature;
  float top_k;
  float top_p;
  float min_p;
  float uniform;
};

// The kernels as built for one instruction set.
struct Variant {
  const char* name;
  const Format* formats;  // up to one without a name
  void (*rms_norm)(float* residual, const float* update, const float* weight, float eps, int rows, int width,
                   float* output);
  void (*rotate_and_store)(float* qkv, const Rotation&, const int32_t* slots, int rows, int query_heads, Pool,
                           float* queries);
  void (*rotate_heads)(float* x, const Rotation&, int rows, int heads, int dim);
  void (*store_keys)(const float* x, const int32_t* slots, int rows, Pool);
  void (*attend)(const Attention&, const AttentionTask&, const AttentionTask* next);
  void (*merge)(const Attention&, int row, const Part* parts, int count);
  void (*gate)(float* x, const float* gates, int rows, int width, bool is_one_gate);
  void (*activate)(const float* gates, const float* ups, int width, Activation, float* output);  // for one row
  void (*add)(float* x, const float* addend, int width);                                         // likewise
  void (*soft_cap)(float* x, int rows, int width, float cap);
  void (*convolve)(const Convolution&, const Recurrence&);
  void (*delta_rule)(const DeltaRule&, const Recurrence&);
  void (*mamba_scan)(const MambaScan&, const Recurrence&, int rows);
  int32_t (*sample)(const float* logits, int vocabulary, const Filters&);
  double (*multiply_in_cache)(int repeats);
  void (*read_memory)(const char* memory, size_t bytes);
};

extern const Variant portable, avx2, avx512_vnni, avx512_bf16;

}  // namespace trunkline
