// Just enough of HIP for clang to compile the kernels with no ROCm installed.
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads, waves) __attribute__((amdgpu_flat_work_group_size(1, threads)))
struct StandInDim { unsigned x; };
#define threadIdx (StandInDim{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (StandInDim{__builtin_amdgcn_workgroup_id_x()})
#define gridDim (StandInDim{__builtin_amdgcn_grid_size_x() / FP_THREADS})
__device__ inline void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
__device__ inline long long __shfl_up(long long value, unsigned delta, int width) {
  const int source = (threadIdx.x % width - delta) * 4;
  const unsigned low = __builtin_amdgcn_ds_bpermute(source, int(value));
  return (long long)__builtin_amdgcn_ds_bpermute(source, int(value >> 32)) << 32 | low;
}
template <class T> __device__ T atomicMin(T* word, T value) { return __atomic_fetch_min(word, value, __ATOMIC_RELAXED); }
template <class T> __device__ T atomicAdd(T* word, T value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
