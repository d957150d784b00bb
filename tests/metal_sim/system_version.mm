// The version of macOS that is simulated.
#include <utility>

#include "metal_sim.h"
#include "objects.h"

namespace {

std::pair<long, long>& version() {
  static std::pair<long, long> simulated = [] {
    const char* given = std::getenv("METAL_SIM_MACOS");
    char* dot = nullptr;
    const long major = std::strtol(given != nullptr ? given : "26.0", &dot, 10);
    metal_sim::require(*dot == '.', "METAL_SIM_MACOS must be a version such as 14.3");
    return std::pair(major, std::strtol(dot + 1, nullptr, 10));
  }();
  return simulated;
}

}  // namespace

bool metal_sim::is_macos_at_least(long major, long minor) {
  return version() >= std::pair(major, minor);
}

@implementation NSProcessInfo
+ (NSProcessInfo*)processInfo {
  return [self new];
}
- (BOOL)isOperatingSystemAtLeastVersion:(NSOperatingSystemVersion)wanted {
  return metal_sim::is_macos_at_least(wanted.majorVersion, wanted.minorVersion);
}
@end

void metal_sim_set_macos_version(long major, long minor) { version() = {major, minor}; }
