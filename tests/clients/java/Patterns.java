import java.util.Scanner;
import java.util.regex.Pattern;

/**
 * Reads lines of a pattern and a text, with a tab between them. For each, it prints whether the pattern matches the
 * text's ASCII characters in RE2/J, whether it matches the text in Java, and what Java's replaceAll makes of the text.
 */
public class Patterns {
    public static void main(String[] args) throws Exception {
        var output = new java.io.PrintStream(System.out, true, "UTF-8");
        var input = new Scanner(System.in, "UTF-8");
        while (input.hasNextLine()) {
            var fields = input.nextLine().split("\t", -1);
            output.println(byRe2j(fields[0], fields[1]) + " " + byJava(fields[0], fields[1]));
        }
    }

    static String byRe2j(String pattern, String text) {
        try {
            return String.valueOf(com.google.re2j.Pattern.matches(pattern, text.replaceAll("\\P{ASCII}", "")));
        } catch (com.google.re2j.PatternSyntaxException refusal) {
            return "invalid";
        }
    }

    static String byJava(String pattern, String text) {
        try {
            return Pattern.matches(pattern, text) + " " + text.replaceAll(pattern, "<$0>");
        } catch (java.util.regex.PatternSyntaxException refusal) {
            return "invalid";
        }
    }
}
