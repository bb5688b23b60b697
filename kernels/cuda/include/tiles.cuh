// How a generated kernel moves a vector: in one access if it is whole, since its plan has chosen
// LANES for that to be aligned, or else by lanes.
#include "vector.cuh"

// It stays packed until a lane is read, so that a thread need not wait for one load to start the next.
template <class Element>
struct Tile {
  Packed<Element, LANES> packed;

  INLINE Element operator[](int k) const {
    Element lanes[LANES];
    memcpy(lanes, &packed, sizeof lanes);
    return lanes[k];
  }
};

template <class Element>
INLINE void load_tile(Tile<Element>& tile, const Element* at, i64 step, int count) {
  if (step == 1 && count == LANES) {
    tile.packed = load_packed<LANES>(at);
    return;
  }
  Element lanes[LANES] = {};
  UNROLL for (int k = 0; k < LANES; ++k) {
    if (step == 0 || k < count) lanes[k] = k && step == 0 ? lanes[0] : __ldg(at + k * step);
  }
  memcpy(&tile.packed, lanes, sizeof lanes);
}

template <class Element>
INLINE void store_lanes(const Element (&lanes)[LANES], Element* at, i64 step, int count) {
  if (step == 1 && count == LANES) {
    Packed<Element, LANES> packed;
    memcpy(&packed, lanes, sizeof lanes);
    store_packed(at, packed);
    return;
  }
  UNROLL for (int k = 0; k < LANES; ++k) {
    if (k < count) at[k * step] = lanes[k];
  }
}

#define TILE(type, name) Tile<type> name
#define LOAD load_tile
#define STORE store_lanes
