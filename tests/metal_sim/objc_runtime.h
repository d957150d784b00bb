// What the root class needs of the runtime.
#pragma once

extern "C" {
void* sim_objc_allocate(void* type);
void sim_objc_dispose(void* object);
bool sim_objc_responds(void* object, const void* selector);
}
