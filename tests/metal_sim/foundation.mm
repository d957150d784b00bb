#include <algorithm>
#include <string>
#include <vector>

#include "objects.h"

using metal_sim::require;

@implementation NSString {
  std::string _text;
}
+ (instancetype)stringWithUTF8String:(const char*)text {
  NSString* string = [self new];
  string->_text = text;
  return string;
}
- (const char*)UTF8String {
  return _text.c_str();
}
@end

@implementation NSNumber
@synthesize longLongValue = _longLongValue;
+ (NSNumber*)numberWithLongLong:(long long)value {
  NSNumber* number = [self new];
  number->_longLongValue = value;
  return number;
}
@end

@implementation NSError {
 @public
  NSString* _description;
}
- (NSString*)localizedDescription {
  return _description;
}
@end

NSError* metal_sim::make_error(const char* message) {
  NSError* error = [NSError new];
  error->_description = [NSString stringWithUTF8String:message];
  return error;
}

@implementation NSArray {
 @protected
  std::vector<id> _elements;
}
- (NSUInteger)count {
  return _elements.size();
}
- (id)objectAtIndexedSubscript:(NSUInteger)index {
  require(index < _elements.size(), "an array index is out of range");
  return _elements[index];
}
- (NSUInteger)countByEnumeratingWithState:(NSFastEnumerationState*)state
                                  objects:(__unsafe_unretained id[])buffer
                                    count:(NSUInteger)count {
  if (state->state == _elements.size()) return 0;
  buffer[0] = _elements[state->state++];
  state->itemsPtr = buffer;
  state->mutationsPtr = state->extra;
  return 1;
}
@end

@implementation NSMutableArray
- (void)addObject:(id)object {
  require(object != nil, "nil was added to an array");
  _elements.push_back(object);
}
@end

@implementation NSDictionary {
 @protected
  std::vector<std::pair<id, id>> _entries;
}
- (NSArray*)allKeys {
  NSMutableArray* keys = [NSMutableArray new];
  for (const auto& entry : _entries) [keys addObject:entry.first];
  return keys;
}
- (id)objectForKeyedSubscript:(id)key {
  for (const auto& entry : _entries) {
    if (entry.first == key) return entry.second;
  }
  return nil;
}
@end

@implementation NSMutableDictionary
- (void)setObject:(id)object forKeyedSubscript:(id)key {
  require(key != nil, "nil was used as a dictionary's key");
  std::erase_if(_entries, [&](const auto& entry) { return entry.first == key; });
  if (object != nil) _entries.emplace_back(key, object);
}
@end
