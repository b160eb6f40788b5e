package io.pannier;

import com.google.protobuf.ByteOutput;
import com.google.protobuf.ByteString;
import com.google.protobuf.CodedInputStream;
import com.google.protobuf.Parser;
import com.google.protobuf.UnsafeByteOperations;
import io.grpc.HasByteBuffer;
import io.grpc.MethodDescriptor;
import io.grpc.MethodDescriptor.Marshaller;
import io.grpc.Status;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/**
 * Takes a large value from the network's buffers to its codec with one copy.
 *
 * <p>Stock gRPC and protobuf make three: into an array for the message, into a ByteString, and out.
 */
final class Payloads {
  /** Below this, a copy costs less than avoiding it. */
  private static final int LARGE_BYTES = 4096;

  private Payloads() {}

  /** Returns a method whose large replies are parsed straight from the network's buffers. */
  static <Q, R> MethodDescriptor<Q, R> parsingInPlace(
      MethodDescriptor<Q, R> method, Parser<R> parser) {
    Marshaller<R> stock = method.getResponseMarshaller();
    var inPlace =
        new Marshaller<R>() {
          @Override
          public InputStream stream(R reply) {
            return stock.stream(reply);
          }

          @Override
          public R parse(InputStream message) {
            try {
              return message.available() >= LARGE_BYTES
                      && message.markSupported()
                      && message instanceof HasByteBuffer source
                      && source.byteBufferSupported()
                  ? parser.parseFrom(CodedInputStream.newInstance(buffersOf(message, source)))
                  : stock.parse(message);
            } catch (IOException error) {
              throw Status.INTERNAL
                  .withDescription("a reply is malformed")
                  .withCause(error)
                  .asRuntimeException();
            }
          }
        };
    return method.toBuilder(method.getRequestMarshaller(), inPlace).build();
  }

  /** Returns a value's own array if it is large. Nobody else may use the value afterwards. */
  static byte[] take(ByteString value) {
    if (value.size() < LARGE_BYTES) {
      return value.toByteArray();
    }
    var finder = new ArrayFinder();
    try {
      UnsafeByteOperations.unsafeWriteTo(value, finder);
    } catch (IOException impossible) {
      throw new UncheckedIOException(impossible);
    }
    return finder.array != null && finder.array.length == value.size()
        ? finder.array
        : value.toByteArray();
  }

  private static List<ByteBuffer> buffersOf(InputStream message, HasByteBuffer source)
      throws IOException {
    // The mark stops gRPC from releasing each buffer as it is skipped.
    message.mark(message.available());
    List<ByteBuffer> buffers = new ArrayList<>();
    while (message.available() > 0) {
      ByteBuffer buffer = source.getByteBuffer();
      buffers.add(buffer);
      message.skipNBytes(buffer.remaining());
    }
    return buffers;
  }

  /** Notes the array that a ByteString is made of, if it is the whole of one. */
  private static final class ArrayFinder extends ByteOutput {
    byte[] array;

    @Override
    public void writeLazy(byte[] bytes, int offset, int length) {
      array = length == bytes.length ? bytes : null;
    }

    @Override
    public void writeLazy(ByteBuffer bytes) {}

    @Override
    public void write(byte value) {}

    @Override
    public void write(byte[] bytes, int offset, int length) {}

    @Override
    public void write(ByteBuffer bytes) {}
  }
}
