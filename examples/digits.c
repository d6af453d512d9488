/* Read handwritten digits with the network that export_digits.py builds, and no Python.
 *
 *     digits WEIGHTS IMAGES
 *
 * IMAGES holds 28 x 28 bytes for each image. Each line of the output is a digit and its probability.
 */
#include <stdio.h>

#include "digits.h"

enum { PIXELS = 28 * 28, BATCH = 64 };

static int classify(digits_weights *weights, FILE *images) {
    static uint8_t pixels[BATCH * PIXELS];
    int64_t digits[BATCH];
    float confidences[BATCH];
    size_t count;

    /* The last batch may be smaller: one object file serves every count. */
    while ((count = fread(pixels, PIXELS, BATCH, images)) > 0) {
        int status = digits_run(weights, (int64_t)count, pixels, digits, confidences);
        if (status != DIGITS_OK)
            return status;
        for (size_t at = 0; at < count; at++)
            printf("%d %.4f\n", (int)digits[at], confidences[at]);
    }
    return DIGITS_OK;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s WEIGHTS IMAGES\n", argv[0]);
        return 2;
    }
    FILE *images = fopen(argv[2], "rb");
    if (!images) {
        perror(argv[2]);
        return 1;
    }

    digits_weights *weights;
    int status = digits_load(argv[1], &weights);
    if (status == DIGITS_OK)
        status = digits_set_threads(2);
    if (status == DIGITS_OK)
        status = classify(weights, images);
    if (status != DIGITS_OK)
        fprintf(stderr, "%s: %s\n", argv[0], digits_message(status));

    digits_free(weights);
    fclose(images);
    return status != DIGITS_OK;
}
