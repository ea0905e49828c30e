/* Continues a prompt of token ids, always with the likeliest token: generate WEIGHTS COUNT ID... */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lm.h"

static lowfp_tensor size(int64_t *value) { return (lowfp_tensor){.data = value, .bytes = sizeof *value}; }

static int64_t likeliest(const lowfp_tensor *logits) {
    const float *scores = logits->data;
    int64_t best = 0;
    for (int64_t id = 1; id < logits->shape[1]; id++)
        if (scores[id] > scores[best]) best = id;
    return best;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s WEIGHTS COUNT ID...\n", argv[0]);
        return 2;
    }
    int64_t count = atoll(argv[2]), unread = argc - 3, ids[unread];
    for (int64_t i = 0; i < unread; i++) ids[i] = atoll(argv[3 + i]);

    /* The KV cache is the inputs that stay null here. The first call allocates it, for `capacity` tokens. */
    lowfp_tensor inputs[LM_INPUTS] = {0}, outputs[LM_OUTPUTS] = {0};
    int64_t past = 0, capacity = unread + count, keep = 1;
    inputs[LM_INPUT_PAST] = size(&past);
    inputs[LM_INPUT_CAPACITY] = size(&capacity);
    inputs[LM_INPUT_KEEP] = size(&keep);

    lowfp_error error;
    lm_model *model;
    int status = lm_open(argv[1], 0, &model, &error);
    while (status == LOWFP_OK && count-- > 0) {
        inputs[LM_INPUT_IDS] = (lowfp_tensor){.data = ids, .bytes = sizeof ids, .rank = 1, .shape = {unread}};
        status = lm_run(model, inputs, LM_INPUTS, outputs, LM_OUTPUTS, &error);
        if (status == LOWFP_OK) {
            past += unread;
            ids[0] = likeliest(&outputs[LM_OUTPUT_LOGITS]);
            unread = 1;
            printf("%" PRId64 "%s", ids[0], count ? " " : "\n");
        }
    }
    if (status != LOWFP_OK) fprintf(stderr, "%s\n", error.message);

    lm_release(inputs, LM_INPUTS);
    lm_release(outputs, LM_OUTPUTS);
    lm_close(model);
    return status != LOWFP_OK;
}
