// What tests can ask of the simulator. C linkage, so that Python reaches it through ctypes.
#pragma once

#include <cstdint>

extern "C" {

/// After `skipped` more have succeeded, the next `count` buffers are nil. 0 turns this off.
void metal_sim_fail_allocations(long skipped, long count);
/// After `skipped` more commits, one command buffer fails and does none of its work. -1 for none.
void metal_sim_fail_command_buffer(long skipped);
/// 26.0 at first, or the environment's METAL_SIM_MACOS. Set it before the device is opened.
void metal_sim_set_macos_version(long major, long minor);
void metal_sim_set_limits(std::uint64_t max_buffer_length, std::uint64_t working_set);

/// Finishes all committed work.
void metal_sim_drain();
long metal_sim_live_objects();
long metal_sim_live_buffers();
long metal_sim_libraries_compiled();
/// How many kernels of the shaders have not been asked for.
long metal_sim_kernels_unused();
long metal_sim_graphs_encoded();
/// Makes an id<MTLBuffer> report that it has no hazard tracking, as MLX's do.
void metal_sim_mark_untracked(void* buffer);
/// The `contents` of an id<MTLBuffer>.
void* metal_sim_buffer_contents(void* buffer);
}
