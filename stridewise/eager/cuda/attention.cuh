// FlashAttention: the scores exist only as one tile, in the registers of one block.
//
// A block is 16 by 16 threads. It owns 16 * R rows, which are queries or keys, and meets the others
// 64 at a time. A thread has every 16th row and column of a tile, and so half a warp shares a row.

#ifndef SW_ATTENTION  // Several kernels may share a source.
#define SW_ATTENTION

namespace sw::attention {

constexpr int SIDE = 16, C = 4, MET = SIDE * C;

#define SW_EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

__device__ inline float fused(float a, float b, float c) { return fmaf(a, b, c); }
__device__ inline double fused(double a, double b, double c) { return fma(a, b, c); }
__device__ inline float exponential(float x) { return expf(x); }
__device__ inline double exponential(double x) { return exp(x); }
template <class T> __device__ T lowest() { return T(bit_cast<float>(0xff800000u)); }

template <class T> struct Matrix {
  T* data;
  int64 down, across;
  __device__ T& operator()(int64 row, int64 column = 0) const { return data[row * down + column * across]; }
};

// One head. K and V are the widths of keys and values. Masks has `applied` and `replaces`.
template <class T, int R, int K, int V, bool Causal, class Masks> struct Head {
  static constexpr int OWN = SIDE * R, WIDEST = ((K > V ? K : V) + SIDE - 1) / SIDE * SIDE;
  static constexpr int SLICE = WIDEST * sizeof(T) <= 1024 ? 16 : 4;  // Rows that fit in 16 KiB.
  template <int Width> using Sums = T[R][(Width + SIDE - 1) / SIDE];
  using Tile = T[R][C];
  using Input = Matrix<const T>;

  struct Shared {  // The odd lengths spread a column over the banks.
    T tile[OWN][MET + 1];
    union {
      struct { T own[SIDE][OWN + 1], met[SIDE][MET + 1]; } factors;
      T slice[SLICE][WIDEST];
    };
  };
  struct Rows {
    int64 first, end;  // The end is that of the whole matrix.
  };

  Shared& shared;
  int64 queries, keys;
  T scale;
  Masks masks;
  Input query, key, value;

  static __device__ int x() { return threadIdx.x % SIDE; }
  static __device__ int y() { return threadIdx.x / SIDE; }
  static __device__ int64 row(Rows own, int r) { return own.first + y() + SIDE * r; }
  static __device__ int64 column(Rows met, int c) { return met.first + x() + SIDE * c; }

  static __device__ T padded(Input from, Rows rows, int row, int column, int width) {
    return rows.first + row < rows.end && column < width ? from(rows.first + row, column) : T(0);
  }

  // tile = a[own] @ b[met].T
  template <int Width> __device__ void multiply(Tile& tile, Input a, Rows own, Input b, Rows met) {
    SW_EACH(r, R) SW_EACH(c, C) tile[r][c] = 0;
#pragma unroll 1
    for (int start = 0; start < Width; start += SIDE) {
      SW_EACH(r, R) shared.factors.own[x()][y() + SIDE * r] = padded(a, own, y() + SIDE * r, start + x(), Width);
      SW_EACH(c, C) shared.factors.met[x()][y() + SIDE * c] = padded(b, met, y() + SIDE * c, start + x(), Width);
      __syncthreads();
#pragma unroll 4
      for (int at = 0; at < (Width < SIDE ? Width : SIDE); at++) {
        SW_EACH(r, R) SW_EACH(c, C) {
          tile[r][c] = fused(shared.factors.own[at][y() + SIDE * r], shared.factors.met[at][x() + SIDE * c], tile[r][c]);
        }
      }
      __syncthreads();
    }
  }

  // sums += tile @ b[met]
  template <int Width> __device__ void accumulate(Sums<Width>& sums, const Tile& tile, Input b, Rows met) {
    constexpr int W = (Width + SIDE - 1) / SIDE;
    SW_EACH(r, R) SW_EACH(c, C) shared.tile[y() + SIDE * r][x() + SIDE * c] = tile[r][c];
#pragma unroll 1
    for (int start = 0; start < MET && met.first + start < met.end; start += SLICE) {
#pragma unroll 2
      for (int at = threadIdx.x; at < SLICE * W * SIDE; at += SIDE * SIDE) {
        const int line = at / (W * SIDE), place = at % (W * SIDE);
        shared.slice[line][place] = padded(b, met, start + line, place, Width);
      }
      __syncthreads();
#pragma unroll 2
      for (int at = 0; at < SLICE; at++) {
        SW_EACH(r, R) SW_EACH(w, W) {
          sums[r][w] = fused(shared.tile[y() + SIDE * r][start + at], shared.slice[at][x() + SIDE * w], sums[r][w]);
        }
      }
      __syncthreads();
    }
  }

  template <int Width, class Finish>
  static __device__ void store(Matrix<T> to, Rows own, const Sums<Width>& sums, Finish finish) {
    SW_EACH(r, R) SW_EACH(w, (Width + SIDE - 1) / SIDE) {
      if (row(own, r) < own.end && x() + SIDE * w < Width) to(row(own, r), x() + SIDE * w) = finish(sums[r][w], r);
    }
  }

  __device__ bool sees(int64 q, int64 k) const { return q < queries && k < keys && (!Causal || k <= q); }
  __device__ int64 keys_seen_by(Rows own) const { return Causal ? minimum(keys, own.first + OWN) : keys; }

  // Each query keeps its greatest score so far, and rescales its sums when that changes.
  __device__ void attend(int64 block, Matrix<T> result, Matrix<T> peaks, Matrix<T> totals) {
    const Rows own = {block * OWN, queries};
    Sums<V> sums = {};
    T peak[R], total[R] = {};
    SW_EACH(r, R) peak[r] = lowest<T>();
    for (Rows met = {0, keys_seen_by(own)}; met.first < met.end; met.first += MET) {
      Tile tile;
      multiply<K>(tile, query, own, key, met);
      SW_EACH(r, R) {
        T most = peak[r], added = 0;
        SW_EACH(c, C) {
          const int64 q = row(own, r), k = column(met, c);
          tile[r][c] = sees(q, k) ? masks.applied(tile[r][c] * scale, q, k) : lowest<T>();
          most = maximum(most, tile[r][c]);
        }
        most = reduce<SIDE, 1>(most, [](T a, T b) { return maximum(a, b); });
        const T shift = most == lowest<T>() ? T(0) : most, kept = exponential(peak[r] - shift);
        SW_EACH(c, C) added += tile[r][c] = exponential(tile[r][c] - shift);
        SW_EACH(w, (V + SIDE - 1) / SIDE) sums[r][w] *= kept;
        peak[r] = most, total[r] = total[r] * kept + added;
      }
      accumulate<V>(sums, tile, value, met);
    }
    SW_EACH(r, R) {
      total[r] = reduce<SIDE, 1>(total[r], [](T a, T b) { return a + b; });
      if (x() == 0 && row(own, r) < queries) {
        peaks(row(own, r)) = peak[r] == lowest<T>() ? T(0) : peak[r];
        totals(row(own, r)) = total[r];
      }
    }
    store<V>(result, own, sums, [&](T sum, int r) { return sum / maximum(total[r], T(1)); });
  }

  struct Saved {
    Input grad, peaks, totals, means;
  };

  // Computes a tile of weights again, and the gradients of its scores.
  template <bool OwnsKeys> __device__ void recompute(Tile& weights, Tile& by_scores, Rows own, Rows met, const Saved& saved) {
    multiply<K>(weights, OwnsKeys ? key : query, own, OwnsKeys ? query : key, met);
    multiply<V>(by_scores, OwnsKeys ? value : saved.grad, own, OwnsKeys ? saved.grad : value, met);
    SW_EACH(r, R) SW_EACH(c, C) {
      const int64 q = OwnsKeys ? column(met, c) : row(own, r), k = OwnsKeys ? row(own, r) : column(met, c);
      T weight = 0, by_score = 0;
      if (sees(q, k)) {
        const T score = masks.applied(weights[r][c] * scale, q, k);
        weight = exponential(score - saved.peaks(q)) / maximum(saved.totals(q), T(1));
        if (!masks.replaces(q, k)) by_score = (by_scores[r][c] - saved.means(q)) * weight;
      }
      weights[r][c] = weight, by_scores[r][c] = by_score;
    }
  }

  // The first blocks own queries, and the rest keys. So nothing is atomic, and sums have one order.
  __device__ void differentiate(int64 block, const Saved& saved, Matrix<T> by_query, Matrix<T> by_key, Matrix<T> by_value) {
    const int64 query_blocks = (queries + OWN - 1) / OWN;
    const auto scaled = [&](T sum, int) { return sum * scale; };
    Tile weights, by_scores;
    Sums<K> sums = {};
    if (block < query_blocks) {
      const Rows own = {block * OWN, queries};
      for (Rows met = {0, keys_seen_by(own)}; met.first < met.end; met.first += MET) {
        recompute<false>(weights, by_scores, own, met, saved);
        accumulate<K>(sums, by_scores, key, met);
      }
      store<K>(by_query, own, sums, scaled);
      return;
    }
    const Rows own = {(block - query_blocks) * OWN, keys};
    Sums<V> value_sums = {};
    for (Rows met = {Causal ? own.first : 0, queries}; met.first < met.end; met.first += MET) {
      recompute<true>(weights, by_scores, own, met, saved);
      accumulate<V>(value_sums, weights, saved.grad, met);
      accumulate<K>(sums, by_scores, query, met);
    }
    store<K>(by_key, own, sums, scaled);
    store<V>(by_value, own, value_sums, [](T sum, int) { return sum; });
  }
};

}  // namespace sw::attention

#endif
