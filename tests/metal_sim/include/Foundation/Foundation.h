// As much of Foundation as the back end and the simulator use.
#pragma once
#pragma clang system_header

#include <stddef.h>
#include <stdint.h>

#ifndef __MAC_OS_X_VERSION_MAX_ALLOWED
#define __MAC_OS_X_VERSION_MAX_ALLOWED 260000
#endif

#undef nil
#define nil nullptr
#define YES __objc_yes
#define NO __objc_no
using BOOL = bool;
using NSInteger = long;
using NSUInteger = unsigned long;
using CFTimeInterval = double;

struct NSRange {
  NSUInteger location;
  NSUInteger length;
};
inline NSRange NSMakeRange(NSUInteger location, NSUInteger length) { return {location, length}; }

struct NSFastEnumerationState {
  unsigned long state;
  __unsafe_unretained id* itemsPtr;
  unsigned long* mutationsPtr;
  unsigned long extra[5];
};

@protocol NSObject
- (BOOL)respondsToSelector:(SEL)selector;
@end

@protocol NSCopying
@end

__attribute__((objc_root_class))
@interface NSObject<NSObject> {
  Class isa;
}
+ (instancetype)alloc;
+ (instancetype)new;
- (instancetype)init;
- (void)dealloc;
@end

@interface NSString : NSObject <NSCopying>
+ (instancetype)stringWithUTF8String:(const char*)text;
@property(readonly) const char* UTF8String;
@end

@interface NSNumber : NSObject
+ (NSNumber*)numberWithLongLong:(long long)value;
@property(readonly) long long longLongValue;
@end

@interface NSError : NSObject
@property(readonly) NSString* localizedDescription;
@end

struct NSOperatingSystemVersion {
  NSInteger majorVersion;
  NSInteger minorVersion;
  NSInteger patchVersion;
};

@interface NSProcessInfo : NSObject
@property(class, readonly) NSProcessInfo* processInfo;
- (BOOL)isOperatingSystemAtLeastVersion:(NSOperatingSystemVersion)version;
@end

@interface NSArray<__covariant Element> : NSObject
@property(readonly) NSUInteger count;
- (Element)objectAtIndexedSubscript:(NSUInteger)index;
- (NSUInteger)countByEnumeratingWithState:(NSFastEnumerationState*)state
                                  objects:(__unsafe_unretained id[])buffer
                                    count:(NSUInteger)count;
@end

@interface NSMutableArray<Element> : NSArray <Element>
- (void)addObject:(Element)object;
@end

/// Keys are compared by identity, as MPSGraph's tensors are.
@interface NSDictionary<__covariant Key, __covariant Value> : NSObject
@property(readonly) NSArray<Key>* allKeys;
- (Value)objectForKeyedSubscript:(Key)key;
@end

@interface NSMutableDictionary<Key, Value> : NSDictionary <Key, Value>
- (void)setObject:(Value)object forKeyedSubscript:(Key<NSCopying>)key;
@end
