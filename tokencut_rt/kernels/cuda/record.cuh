// The result that the host reads for one image. Mirrors RECORD in lanczos.py.

struct Record {
    int status, steps;
    float eigenvalue;
    int box[4];  // left, top, right, bottom, in patches
};
