// What the bindings and the kernels agree on. Activations are float32 and row-major.
#pragma once

#include <cstddef>
#include <cstdint>

namespace trunkline {

enum class Dtype { float32, bfloat16, float16 };

// A weight in panels: two vectors of outputs wide, and all of the inputs deep.
struct Matrix {
  Dtype dtype;
  int outputs;
  int inputs;
  bool gated;     // a panel's first vector holds gates, and its second what they multiply
  char* memory;   // zeroed, and aligned to a cache line
};

struct Heads {
  int query;
  int key_value;
  int dim;
  int group() const { return query / key_value; }
};

// One layer's rows, each [key_value heads, slots, dim].
struct Pool {
  Dtype dtype;
  char* keys;
  char* values;
  int64_t slots;
};

// Some query rows of one head group against some keys.
struct AttentionTask {
  const int32_t* slots;
  int keys;
  int visible;  // keys that the first row sees; each later row sees one more, up to `keys`
  int head;
  int first_row;
  int rows;
  int first_part;  // where its rows' results wait to be merged; negative if they are final
};

struct Attention {
  Heads heads;
  Pool pool;
  const float* queries;
  int64_t query_stride;
  float* output;       // [rows, query heads, dim]
  float* parts;        // [parts, query heads, dim]
  float* part_weights; // [parts, query heads]: log2 of the softmax's denominator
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
  size_t (*packed_bytes)(const Matrix&);
  void (*pack)(const Matrix&, const void* source, Dtype source_dtype, int half);
  void (*embed)(const Matrix&, const int32_t* tokens, int rows, float* output);
  void (*linear)(const Matrix&, const float* input, int rows, float* output);
  void (*rms_norm)(float* residual, const float* update, const float* weight, float eps, int rows, int width,
                   float* output);
  void (*rotate_and_store)(float* qkv, const float* rotation, const int32_t* slots, int rows, Heads, Pool);
  void (*attend)(const Attention&, const AttentionTask&);
  void (*merge)(const Attention&, int row, const int* parts, int count);
  int32_t (*sample)(const float* logits, int vocabulary, const Filters&);
};

extern const Variant portable, avx2, avx512_bf16;

}  // namespace trunkline
