// The paged cache, laid out as strips for the two products of attention.
//   keys:   [block][head][key feature][16 slots]
//   values: [block][head][strip][16 slots][16 value features]
#pragma once

#include "../operands.h"
#include "../tile.h"

struct Cache {
    void *key_data, *value_data;
    Size type, blocks, heads, key_dim, value_dim;

    Size value_strips() const { return divide_up(value_dim, STRIP); }

    template <class T>
    T* keys(Size block, Size head) const {
        return static_cast<T*>(key_data) + (block * heads + head) * key_dim * STRIP;
    }

    template <class T>
    T* values(Size block, Size head) const {
        return static_cast<T*>(value_data) + (block * heads + head) * value_strips() * STRIP * STRIP;
    }
};

struct WriteCache {
    Cache cache;
    Size tokens;
    Rows keys, values;
    const int32_t* slots;

    Scratch scratch() const { return {0, std::max(cache.key_dim, cache.value_strips() * STRIP) * Size(sizeof(float))}; }

    void run(Worker& worker) const {
        worker.share(tokens, [&](Size token) {
            if (slots[token] >= cache.blocks * STRIP) return worker.fail("a slot lies outside the cache");
            if (slots[token] >= 0)
                with_type(cache.type, [&](auto t) { write_token(token, reinterpret_cast<decltype(t)*>(worker.own)); });
        });
    }

    template <class T>
    void write_token(Size token, T* rounded) const {
        const Size block = slots[token] / STRIP, slot = slots[token] % STRIP;
        for (Size head = 0; head < cache.heads; ++head) {
            keys.get(token, head * cache.key_dim, cache.key_dim, rounded);
            T* to = cache.keys<T>(block, head) + FloatFormat<T>::place(slot);
            for (Size i = 0; i < cache.key_dim; ++i) to[i * STRIP] = rounded[i];

            values.get(token, head * cache.value_dim, cache.value_dim, rounded);
            std::fill(rounded + cache.value_dim, rounded + cache.value_strips() * STRIP, T());
            to = cache.values<T>(block, head) + slot * STRIP;
            for (Size strip = 0; strip < cache.value_strips(); ++strip, to += STRIP * STRIP) {
                UNROLL
                for (Size i = 0; i < STRIP; ++i) to[FloatFormat<T>::place(i)] = rounded[strip * STRIP + i];
            }
        }
    }
};
