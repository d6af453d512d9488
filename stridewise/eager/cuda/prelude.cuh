// What every kernel may use. It includes no header, so NVRTC alone can compile it.

typedef long long int64;
typedef unsigned long long uint64;

// The half types are only ever moved and converted. Arithmetic on them is done in float.
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

#ifdef __CUDACC__
__device__ inline float cvt_f32_f16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
__device__ inline unsigned short cvt_rn_f16_f32(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

namespace sw {

template <class To, class From> __device__ To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

__device__ inline float widen(float16 x) { return cvt_f32_f16(x.bits); }
__device__ inline float widen(bfloat16 x) { return bit_cast<float>((unsigned)x.bits << 16); }
__device__ inline float16 to_float16(float x) { return {cvt_rn_f16_f32(x)}; }
__device__ inline bfloat16 to_bfloat16(float x) {  // To nearest, ties to even.
  const unsigned bits = bit_cast<unsigned>(x);
  return {(unsigned short)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// Neighbouring elements that move in one instruction, or in two if they exceed 16 bytes.

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

template <int N, class T> __device__ Pack<T, N> load(const T* from, int count = N) {
  if (count >= N) return *(const Pack<T, N>*)from;
  Pack<T, N> pack = {};
#pragma unroll
  for (int e = 0; e < N; e++) if (e < count) pack.at[e] = from[e];
  return pack;
}

template <int N, class T> __device__ void store(T* to, const Pack<T, N>& pack, int count = N) {
  if (count >= N) { *(Pack<T, N>*)to = pack; return; }
#pragma unroll
  for (int e = 0; e < N; e++) if (e < count) to[e] = pack.at[e];
}

// Arithmetic, with PyTorch's answers at the edges. Integers wrap, which signed ones in C++ do not.

template <class T> __device__ T add(T a, T b) { return T((uint64)a + (uint64)b); }
template <class T> __device__ T sub(T a, T b) { return T((uint64)a - (uint64)b); }
template <class T> __device__ T mul(T a, T b) { return T((uint64)a * (uint64)b); }
template <class T> __device__ T neg(T a) { return sub(T(0), a); }
template <class T> __device__ T maximum(T a, T b) { return a != a || a > b ? a : b; }
template <class T> __device__ T minimum(T a, T b) { return a != a || a < b ? a : b; }

template <class T> __device__ bool signs_differ(T rest, T b) { return rest != 0 && (rest < 0) != (b < 0); }

// Neither a divisor of 0 nor the least integer over -1 has a defined result in C++.
template <class T> __device__ T trunc_divide(T a, T b) { return b == 0 || b == -1 ? mul(a, b) : T(a / b); }
template <class T> __device__ T modulo(T a, T b) { return sub(a, mul(trunc_divide(a, b), b)); }
__device__ inline float modulo(float a, float b) { return fmodf(a, b); }
__device__ inline double modulo(double a, double b) { return fmod(a, b); }

template <class T> __device__ T floor_divide(T a, T b) {
  return sub(trunc_divide(a, b), T(signs_differ(modulo(a, b), b)));
}
template <class T> __device__ T remainder(T a, T b) { return sub(a, mul(floor_divide(a, b), b)); }

template <class T> __device__ T float_remainder(T a, T b) {
  const T rest = modulo(a, b);
  return rest == 0 ? (b < 0 ? T(-0.0) : T(0)) : signs_differ(rest, b) ? rest + b : rest;
}

// As Python's `//`: floor(a / b) is one too high when the quotient rounds up to a whole number.
template <class T> __device__ T float_floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = modulo(a, b), quotient = (a - rest) / b - T(signs_differ(rest, b));
  if (quotient == 0) return T(copysign(0.0, double(a / b)));
  const T whole = T(floor(double(quotient)));
  return quotient - whole > T(0.5) ? whole + 1 : whole;
}

template <class T> __device__ T power(T a, T b) {
  if (b < 0) return a == 1 || a == -1 ? (b & 1 ? a : T(1)) : T(0);
  T result = 1;
  for (; b; b >>= 1, a = mul(a, a)) if (b & 1) result = mul(result, a);
  return result;
}

template <class T> __device__ T shift_left(T a, T b) { return (uint64)b < 8 * sizeof(T) ? T((uint64)a << b) : T(0); }
template <class T> __device__ T shift_right(T a, T b) { return (uint64)b < 8 * sizeof(T) ? T(a >> b) : T(a < 0 ? -1 : 0); }

template <class T> __device__ T logaddexp(T a, T b) {
  return a == b ? a + T(0.6931471805599453) : maximum(a, b) + T(log1p(exp(-fabs(double(a - b)))));
}

// The word at a position of a seed's Philox4x32-10 stream.
__device__ inline int64 philox(int64 seed, int64 position) {
  unsigned a = unsigned(position >> 2), b = unsigned(position >> 34), c = 0, d = 0;
#pragma unroll
  for (unsigned round = 0; round < 10; round++) {
    const uint64 first = (uint64)a * 0xD2511F53u, second = (uint64)c * 0xCD9E8D57u;
    a = unsigned(second >> 32) ^ b ^ (unsigned(seed) + round * 0x9E3779B9u);
    c = unsigned(first >> 32) ^ d ^ (unsigned(seed >> 32) + round * 0xBB67AE85u);
    b = unsigned(second), d = unsigned(first);
  }
  return position & 2 ? (position & 1 ? d : c) : (position & 1 ? b : a);
}

// An index that is data. A negative one counts from the end, and none can leave its buffer.
template <class I> __device__ I clamp_index(int64 index, I size) {
  return I(minimum(uint64(index < 0 ? index + size : index), uint64(size - 1)));
}

// Threads working together. Every thread of the block must make the call.

template <int Bytes> struct Word { typedef unsigned type; };
template <> struct Word<8> { typedef uint64 type; };

template <class T> __device__ T shuffle(T value, int from_lane) {
  typename Word<sizeof(T)>::type word = 0;
  memcpy(&word, &value, sizeof(T));
  return bit_cast<T>(__shfl_sync(0xffffffffu, word, from_lane));
}

// Combines the values of the Lanes threads of a row, which lie Step apart, and gives each of them
// the very same result. Shuffles serve within a warp, and `shared`, a word for each thread, beyond.
template <int Lanes, int Step, class T, class Combine>
__device__ T reduce(T value, Combine combine, T* shared = nullptr) {
  const int thread = threadIdx.x, span = Lanes * Step;
#pragma unroll
  for (int gap = Step; gap < span && gap < 32; gap *= 2) {
    const T other = shuffle(value, (thread ^ gap) % 32);
    value = thread & gap ? combine(other, value) : combine(value, other);
  }
  if (span <= 32) return value;
  const int gap = Step < 32 ? 32 : Step, first = thread / span * span + thread % Step;
  shared[thread] = value;
  __syncthreads();
  value = shared[first];
#pragma unroll
  for (int at = gap; at < span; at += gap) value = combine(value, shared[first + at]);
  __syncthreads();  // The next reduction uses the same memory.
  return value;
}

// `*place = change(*place)` as one step. A narrow element is swapped with the word around it.
template <class T, class Change> __device__ void atomically(T* place, Change change) {
  typedef typename Word<sizeof(T)>::type W;
  W* const word = (W*)((uint64)place & ~uint64(sizeof(W) - 1));
  const int shift = 8 * int((uint64)place & (sizeof(W) - 1));
  const W mask = ~W(0) >> 8 * (sizeof(W) - sizeof(T)) << shift;
  for (W seen = *word;;) {
    const T value = change(bit_cast<T>(W(seen >> shift)));
    W bits = 0;
    memcpy(&bits, &value, sizeof(T));
    const W found = atomicCAS(word, seen, W((seen & ~mask) | bits << shift));
    if (found == seen) return;
    seen = found;
  }
}

}  // namespace sw
