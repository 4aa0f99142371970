// Divides a matmul's rows into tiles, which fit the registers, and those into bands, which fit a cache.
#pragma once

#include "simd.h"
#include "threads.h"

namespace trunkline {
namespace {

// A task is one band times one panel.
struct Band {
  const Matrix* matrix;
  int first_tile, end_tile;

  int tiles() const { return end_tile - first_tile; }
};

struct Tiling {
  int tile_count = 0, band_count = 0;
  const Matrix** matrices;  // of each tile
  int* first_rows;          // of each tile, and then the last one's end
  Band* bands;

  // `lay_out(arena, tiles)` takes whatever other memory the matmul needs.
  template <class LayOut> Tiling(const Matmul& job, int tile_rows, int band_tiles, LayOut lay_out) {
    size_t tiles = 0;
    for (int group = 0; group < job.group_count; ++group) tiles += ceil_div(job.groups[group].rows, tile_rows);
    lay_out_scratch(Scope::loop, [&](Arena& arena) {
      lay_out(arena, tiles);
      matrices = arena.take<const Matrix*>(tiles);
      first_rows = arena.take<int>(tiles + 1);
      bands = arena.take<Band>(tiles);
    });
    first_rows[0] = 0;
    for (int group = 0; group < job.group_count; ++group) divide(job.groups[group], tile_rows, band_tiles);
  }

  int rows(int tile) const { return first_rows[tile + 1] - first_rows[tile]; }

 private:
  // Rows are spread evenly: two middling tiles are quicker than a full one and a scrap.
  void divide(RowGroup group, int tile_rows, int band_tiles) {
    const int tiles = ceil_div(group.rows, tile_rows), first = tile_count, count = ceil_div(tiles, band_tiles);
    for (int band = 0; band < count; ++band) {
      bands[band_count++] = {group.matrix, first + band * tiles / count, first + (band + 1) * tiles / count};
    }
    for (int index = 0; index < tiles; ++index, ++tile_count) {
      matrices[tile_count] = group.matrix;
      first_rows[tile_count + 1] = first_rows[tile_count] + group.rows / tiles + (index < group.rows % tiles);
    }
  }
};

}  // namespace
}  // namespace trunkline
