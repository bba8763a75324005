/* Prints the lines that kernels logged with pu.print. runtime/format/log.py describes the trap buffer's layout. */
#include "pumice_program.h"

enum { COUNT_WORD = 1, HEADER_WORDS = 2, MOST_LINES = 4096 };

/* Uses the fewest digits, from six on, that tell the number from its neighbours. */
static void print_float(double value, bool is_single) {
    for (int digits = 6; digits < 18; digits++) {
        char text[32];
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (is_single ? strtof(text, NULL) == (float)value : strtod(text, NULL) == value) {
            fputs(text, stdout);
            return;
        }
    }
    fputs("nan", stdout);
}

/* Prints the field that `text` starts with, and returns the number of words that it took: 0 if there is no field. */
static int print_field(const char *text, const uint32_t *words) {
    union {
        uint32_t words[2];
        int32_t i32;
        int64_t i64;
        uint64_t u64;
        float f32;
        double f64;
    } value = {{0, 0}};
    static const char *const fields[] = {"{bool}", "{i32}", "{u32}", "{f32}", "{i64}", "{u64}", "{f64}"};
    int kind = 0;
    while (kind < 7 && strncmp(text, fields[kind], strlen(fields[kind])) != 0) kind++;
    int count = kind == 7 ? 0 : kind >= 4 ? 2 : 1;
    memcpy(value.words, words, (size_t)count * sizeof *words);
    switch (kind) {
    case 0: fputs(value.words[0] ? "true" : "false", stdout); break;
    case 1: printf("%" PRId32, value.i32); break;
    case 2: printf("%" PRIu32, value.words[0]); break;
    case 3: print_float(value.f32, true); break;
    case 4: printf("%" PRId64, value.i64); break;
    case 5: printf("%" PRIu64, value.u64); break;
    case 6: print_float(value.f64, false); break;
    default: break;
    }
    return count;
}

static void print_line(const char *text, const uint32_t *words) {
    while (*text) {
        int taken = print_field(text, words);
        words += taken;
        if (!taken) putchar(*text);
        text = taken ? strchr(text, '}') + 1 : text + (text[0] == '{' && text[1] == '{' ? 2 : 1);
    }
    putchar('\n');
}

void pumice_print_log(const pumice_entry *entry, const uint32_t *trap, uint64_t nbytes) {
    uint64_t line_words = (nbytes / sizeof *trap - HEADER_WORDS) / MOST_LINES;
    uint32_t count = trap[COUNT_WORD];
    for (uint32_t i = 0; i < count && i < MOST_LINES; i++) {
        const uint32_t *line = trap + HEADER_WORDS + i * line_words;
        if (line[0] < entry->prints.count) print_line(entry->prints.items[line[0]], line + 1);
    }
    if (count > MOST_LINES)
        printf("... and %" PRIu32 " more lines. Choose the points to print with when=.\n", count - MOST_LINES);
    fflush(stdout);
}
