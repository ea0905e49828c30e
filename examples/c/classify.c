/* Classifies one image of a digit, and prints the bits of its logits: golden values for a testbench. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "digits.h"

/* The first image of digits_held_out.npz, in sixteenths. */
static const int IMAGE[64] = {
     0,  0,  7, 16, 14,  3,  0,  0,
     0,  0,  9, 14, 11, 15,  0,  0,
     0,  0,  1,  5,  0, 15,  5,  0,
     0,  0,  0,  0,  0, 16,  5,  0,
     0,  0,  0,  0,  3, 16,  4,  0,
     0,  0,  0,  1, 12, 14,  1,  0,
     0,  0,  5, 12, 16, 16, 14,  1,
     0,  0,  8, 16, 14, 10, 13,  3,
};

int main(int argc, char **argv) {
    float pixels[64], logits[10];
    for (int i = 0; i < 64; i++) pixels[i] = IMAGE[i] / 16.0f;

    lowfp_tensor input = {.data = pixels, .bytes = sizeof pixels, .rank = 2, .shape = {1, 64}};
    lowfp_tensor output = {.data = logits, .bytes = sizeof logits};
    lowfp_error error;
    digits_model *model;
    int status = digits_open(argc > 1 ? argv[1] : "digits.weights", 1, &model, &error);
    if (status == LOWFP_OK) status = digits_run(model, &input, 1, &output, 1, &error);
    digits_close(model);
    if (status != LOWFP_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    int best = 0;
    for (int digit = 0; digit < 10; digit++) {
        uint32_t bits;
        memcpy(&bits, &logits[digit], sizeof bits);
        printf("%d: %08" PRIx32 " %g\n", digit, bits, logits[digit]);
        if (logits[digit] > logits[best]) best = digit;
    }
    printf("It is a %d.\n", best);
    return 0;
}
