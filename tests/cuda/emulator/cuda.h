// What CUDA C has built in, for g++. It includes nothing, so that compiling is quick.

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one after another.

struct dim3 { unsigned x; };

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim;
void __syncthreads();
unsigned long long emulator_shuffle(unsigned mask, unsigned long long word, int lane);

void* memcpy(void*, const void*, unsigned long);
#define ONE(name) double name(double); float name##f(float);
#define TWO(name) double name(double, double); float name##f(float, float);
ONE(fabs) ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(sqrt) ONE(exp) ONE(exp2) ONE(expm1)
ONE(log) ONE(log2) ONE(log10) ONE(log1p) ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan)
ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh) ONE(erf) ONE(erfc) ONE(lgamma)
TWO(pow) TWO(fmod) TWO(atan2) TWO(hypot) TWO(copysign) TWO(nextafter)
double fma(double, double, double);
float fmaf(float, float, float);
}

inline unsigned __shfl_sync(unsigned mask, unsigned word, int lane) {
  return emulator_shuffle(mask, word, lane);
}
inline unsigned long long __shfl_sync(unsigned mask, unsigned long long word, int lane) {
  return emulator_shuffle(mask, word, lane);
}

// Threads give way only at barriers and shuffles. These exist for just the types that CUDA's do.
#define ADD(T) inline T atomicAdd(T* place, T value) { T old = *place; *place = SUM; return old; }
#define SUM old + value
ADD(float) ADD(double) ADD(unsigned long long)
#undef SUM
#define SUM int(unsigned(old) + unsigned(value))
ADD(int)
#define CAS(T) inline T atomicCAS(T* place, T expected, T value) { \
    T old = *place; if (old == expected) *place = value; return old; }
CAS(unsigned) CAS(unsigned long long)

// The prelude's two lines of PTX.
inline float cvt_f32_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short cvt_rn_f16_f32(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

// EXPORT(kernel) gives Python the kernel's parameters, and a way to call it on 8-byte slots.
namespace emulator {

struct Parameter { int is_pointer, size, is_float; };  // Of a pointer, its element's.
template <class T> constexpr int is_float = 0;
template <> inline constexpr int is_float<float> = 1;
template <> inline constexpr int is_float<double> = 1;
template <class T> constexpr Parameter described = {0, sizeof(T), is_float<T>};
template <class T> constexpr Parameter described<T*> = {1, sizeof(T), 0};

template <class... T> int describe(void (*)(T...), Parameter* out) {
  ((*out++ = described<T>), ...);
  return sizeof...(T);
}

template <int... At> struct Places {};
template <class... T, int... At> void call(void (*kernel)(T...), long long* slots, Places<At...>) {
  kernel(*(T*)(slots + At)...);
}
template <class... T> void call(void (*kernel)(T...), long long* slots) {
  call(kernel, slots, Places<__integer_pack(int(sizeof...(T)))...>());
}

}  // namespace emulator

#define EXPORT(kernel) \
  extern "C" int describe_##kernel(emulator::Parameter* out) { return emulator::describe(kernel, out); } \
  extern "C" void call_##kernel(long long* slots) { emulator::call(kernel, slots); }
