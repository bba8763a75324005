/* CRC-32, as in zlib. It takes eight bytes a step, since all of a model's weights pass through it. */
#include "pumice_internal.h"

uint32_t pumice_checksum(uint32_t so_far, const void *data, size_t nbytes) {
    /* table[k][b] is the effect of byte b followed by k zero bytes. Building it each time keeps threads apart. */
    uint32_t table[8][256];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t effect = byte;
        for (int bit = 0; bit < 8; bit++) effect = (effect >> 1) ^ (effect & 1 ? 0xEDB88320u : 0);
        table[0][byte] = effect;
    }
    for (int k = 1; k < 8; k++)
        for (int byte = 0; byte < 256; byte++)
            table[k][byte] = (table[k - 1][byte] >> 8) ^ table[0][table[k - 1][byte] & 255];

    const unsigned char *next = (const unsigned char *)data;
    uint32_t crc = ~so_far;
    for (; nbytes >= 8; nbytes -= 8, next += 8)
        crc = table[7][next[0] ^ (crc & 255)] ^ table[6][next[1] ^ (crc >> 8 & 255)] ^
              table[5][next[2] ^ (crc >> 16 & 255)] ^ table[4][next[3] ^ (crc >> 24)] ^ table[3][next[4]] ^
              table[2][next[5]] ^ table[1][next[6]] ^ table[0][next[7]];
    for (; nbytes; nbytes--, next++) crc = (crc >> 8) ^ table[0][*next ^ (crc & 255)];
    return ~crc;
}
