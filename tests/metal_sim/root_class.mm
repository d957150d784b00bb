// Compiled without ARC, which forbids implementing these.
#import <Foundation/Foundation.h>

#include "objc_runtime.h"

@implementation NSObject
+ (instancetype)alloc {
  return static_cast<id>(sim_objc_allocate(self));
}
+ (instancetype)new {
  return [[self alloc] init];
}
- (instancetype)init {
  return self;
}
- (void)dealloc {
  sim_objc_dispose(self);
}
- (BOOL)respondsToSelector:(SEL)selector {
  return sim_objc_responds(self, selector);
}
@end
